"""Sends requests as impatient clients do, and knows what is in flight."""

import asyncio
import contextlib
import json
import time

import aiohttp

from support.soak.exchange import Exchange
from support.soak.report import Fault

JOURNAL = "requests.jsonl"


class Client:
    """An asynchronous context manager. It lists its requests in a file beside the server's log."""

    def __init__(self, server):
        self.server = server
        self.in_flight = set()
        self.last_reply = time.monotonic()
        self.usual_seconds = 0.1  # a running mean, so that patience fits any device

    async def __aenter__(self):
        self.journal = self.server.log_file.with_name(JOURNAL).open("a")
        self.http = aiohttp.ClientSession(
            self.server.url,
            headers=self.server.headers,
            # A kept connection could be closed by the server just as it is used again.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(),  # none: that is the watchdog's job
            read_bufsize=2**22,
        )
        return self

    async def __aexit__(self, *_):
        await self.http.close()
        self.journal.close()

    async def post(self, route, body):
        return await self._read(Exchange(route, body), asyncio.Event())

    async def order(self, route, body):
        """Post what must succeed."""
        exchange = await self.post(route, body)
        if exchange.error:
            raise Fault(f"{route} failed", exchange)

    async def call(self, function, *arguments, **options):
        """Run a blocking call to the server beside the traffic."""
        exchange = Exchange(function.__name__, options)
        with self._tracking(exchange):
            result = await asyncio.to_thread(function, *arguments, **options)
            exchange.parts.append(repr(result))
        return result

    async def request(self, route, body, manner, patience):
        """The exchange, or None after a hang-up."""
        exchange, first_event = Exchange(route, body), asyncio.Event()
        if manner in ("wait", "stream"):
            await self._read(exchange, first_event)
            self.usual_seconds += 0.05 * (exchange.ended - exchange.sent - self.usual_seconds)
            return exchange
        reading = asyncio.ensure_future(self._read(exchange, first_event))
        delay = 0.01 + patience * self.usual_seconds
        moment = asyncio.ensure_future(
            first_event.wait() if body["stream"] else asyncio.sleep(delay)
        )
        await asyncio.wait([reading, moment], return_when=asyncio.FIRST_COMPLETED)
        moment.cancel()
        if manner.startswith("abort"):
            await self.order("/abort_request", {"rid": body["rid"]})
        elif reading.cancel():
            return None
        return await reading

    @contextlib.contextmanager
    def _tracking(self, exchange):
        self.in_flight.add(exchange)
        try:
            yield
            self.last_reply = exchange.ended = time.monotonic()
        except asyncio.CancelledError:  # a hang-up
            self.in_flight.remove(exchange)
            raise
        finally:
            if not self.journal.closed:
                print(json.dumps(exchange.record(whole=False)), file=self.journal)
        self.in_flight.remove(exchange)

    async def _read(self, exchange, first_event):
        with self._tracking(exchange):
            async with self.http.post(exchange.route, json=exchange.body) as response:
                exchange.status = response.status
                if response.content_type != "text/event-stream":
                    exchange.parts.append(await response.text())
                async for line in response.content:
                    if line.startswith(b"data: {"):
                        exchange.parts.append(line.removeprefix(b"data: ").decode())
                        exchange.begun = exchange.begun or time.monotonic()
                        first_event.set()
        exchange.begun = exchange.begun or exchange.ended
        return exchange

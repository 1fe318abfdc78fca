"""A timing client for the routes that every sglang release since 0.5.2 has."""

import asyncio
import json
import os
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import aiohttp
import numpy as np

from benchmarks.errors import ServerCrashed, StepFailed

# sglang 1.0 profiles only for whoever has the server's key. Set it to profile a running server.
ADMIN_KEY = os.environ.get("SGLANG_ADMIN_API_KEY") or secrets.token_hex()

T = TypeVar("T")

_FLUSH_ATTEMPTS = 100
_FLUSH_PAUSE_SECONDS = 0.05


@dataclass
class Reply:
    """One streamed generation. Times are `time.perf_counter` seconds."""

    sent_at: float = 0.0
    output_ids: list[int] = field(default_factory=list)
    # (time, tokens so far) for each chunk. A chunk may bring several tokens.
    arrivals: list[tuple[float, int]] = field(default_factory=list)

    @property
    def first_token_at(self) -> float:
        return self.arrivals[0][0]

    @property
    def last_token_at(self) -> float:
        return self.arrivals[-1][0]

    def add_chunk(self, chunk: dict[str, Any], arrived_at: float) -> None:
        if "error" in chunk:
            raise StepFailed(f"the server answered with an error: {chunk['error']}")
        num_tokens = chunk["meta_info"]["completion_tokens"]
        num_new = num_tokens - len(self.output_ids)
        if num_new > 0:
            # A chunk holds all ids so far or only the new ones, depending on the server's flags.
            self.output_ids += chunk["output_ids"][-num_new:]
            self.arrivals.append((arrived_at, num_tokens))


class Client:
    """Requests of random token ids, greedy by default and with end-of-sequence ignored."""

    def __init__(self, session: aiohttp.ClientSession, url: str, vocab_size: int) -> None:
        self.url = url.rstrip("/")
        self.vocab_size = vocab_size
        self.temperature = 0.0
        self.penalties: dict[str, float] = {}
        self.adapter: str | None = None
        self._session = session
        self._random = np.random.default_rng()

    def random_ids(self, num_tokens: int) -> list[int]:
        return [int(token) for token in self._random.integers(self.vocab_size, size=num_tokens)]

    async def generate(
        self, prompt: list[int], new_tokens: int, into: Reply | None = None, logprobs: bool = False
    ) -> Reply:
        """Stream one generation. Pass `into` to watch it while it runs."""
        sampling: dict[str, Any] = {"max_new_tokens": new_tokens, "ignore_eos": True}
        sampling |= {"temperature": self.temperature, **self.penalties}
        body = {"input_ids": prompt, "sampling_params": sampling, "stream": True}
        if self.adapter:
            body["lora_path"] = self.adapter
        if logprobs:
            body["return_logprob"] = True
        reply = into or Reply()
        encoded = json.dumps(body)
        reply.sent_at = time.perf_counter()
        async with self._request("POST", "/generate", encoded) as response:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    arrived_at = time.perf_counter()
                    reply.add_chunk(json.loads(line.removeprefix(b"data: ")), arrived_at)
        if len(reply.output_ids) < new_tokens:
            raise StepFailed(
                f"a request ended after {len(reply.output_ids)} of {new_tokens} tokens"
            )
        return reply

    async def ping(self) -> None:
        """Quicker than /health, which generates a token and sleeps."""
        async with self._request("GET", "/get_model_info") as response:
            await response.read()

    async def server_info(self) -> dict[str, Any]:
        """Generate something first: until then, sglang 0.5.2 never answers this."""
        async with self._request("GET", "/get_server_info") as response:
            return dict(await response.json())

    async def model_names(self) -> list[str]:
        """Of the model, and of its adapters."""
        async with self._request("GET", "/v1/models") as response:
            return [card["id"] for card in (await response.json())["data"]]

    async def post(self, route: str, body: dict[str, Any] | None = None) -> bytes:
        async with self._request("POST", route, json.dumps(body) if body else None) as response:
            return await response.read()

    async def flush_cache(self) -> None:
        """Empty the prefix cache. The server declines until its last request has left."""
        for _ in range(_FLUSH_ATTEMPTS):
            try:
                await self.post("/flush_cache")
                return
            except StepFailed:
                await asyncio.sleep(_FLUSH_PAUSE_SECONDS)
        raise StepFailed("the server would not flush its cache: stop its other clients")

    @asynccontextmanager
    async def _request(
        self, method: str, route: str, body: str | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {ADMIN_KEY}"}
        try:
            async with self._session.request(
                method, self.url + route, data=body, headers=headers
            ) as response:
                if response.status != 200:
                    text = (await response.text()).strip()[:300]
                    raise StepFailed(f"{route} answered HTTP {response.status}: {text}")
                yield response
        except (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError) as error:
            raise ServerCrashed(f"{route} lost its connection ({type(error).__name__})") from error


@asynccontextmanager
async def connect(url: str, vocab_size: int) -> AsyncIterator[Client]:
    """A client with no limit on connections and no timeout of its own."""
    # A kept-alive connection that the server closes just as it is reused would look like a crash.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    timeout = aiohttp.ClientTimeout(total=None)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
        yield Client(session, url, vocab_size)


async def together(jobs: Iterable[Awaitable[T]]) -> list[T]:
    """Run the jobs at once. The first to fail cancels the rest."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        return list(await asyncio.gather(*tasks))
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

"""What an operator or a trainer does to a server under traffic, and which weights that leaves."""

import asyncio
import itertools
import math
import time
from dataclasses import dataclass, field

from support import checkpoints, drafts
from support.colocated import Colocated, buckets
from support.soak.references import plain_model
from support.soak.report import Fault

# The fields of each kind of update.
UPDATES = {
    "disk": {},
    "tensors": {},
    "disk, aborting": {"abort_all_requests": True},
    "tensors, aborting": {"abort_all_requests": True},
    "disk, with every option": {"is_async": True, "torch_empty_cache": True, "weight_version": "1"},
    "disk, in a pause": {},
    "buckets, in a pause": {},
}
OTHERS = ["retract", "in_place", "abort", "update from an empty folder", "update without a flush"]
REFRESH, RELEASES = "the same weights again, in a retracting pause", "releases of memory"
_PAUSE_SECONDS = 0.05


def draw_actions(rng, takes_updates):
    """An update and another action for each wave."""
    if not takes_updates:
        yield from itertools.cycle([("in_place", "retract"), ("abort", "retract")])
    yield "disk", "in_place"  # neither aborts, so the first wave's squeeze ends in retractions
    yield "buckets", REFRESH
    decks = (rng.sample(list(deck), len(deck)) for deck in (UPDATES, [*OTHERS, REFRESH]))
    yield from zip(*map(itertools.cycle, decks), strict=True)


@dataclass
class Span:
    start: float = field(default_factory=time.monotonic)
    end: float = math.inf

    def close(self):
        self.end = time.monotonic()


def versions_for(switches, exchange):
    """Which of two versions can have answered, if each of the spans changed one for the other."""
    before = sum(span.end < exchange.sent for span in switches)
    begun = sum(span.start < exchange.begun for span in switches)
    return {count % 2 for count in range(before, begun + 1)}


class Controls:
    """The server has the checkpoint 0 or 1. One action runs at a time."""

    def __init__(self, client, folder, report):
        self.client, self.events = client, report.events
        self.trainer = Colocated(client.server, folder, tolerance=None)
        self.trainer.config.pop("quantization_config", None)
        maker = drafts if client.server.info["speculative_algorithm"] else checkpoints
        self.tensors = [maker.make_tensors(self.trainer.config, seed) for seed in (0, 1)]
        self.takes_updates = plain_model(client.server) == client.server.model
        self.folders = [plain_model(client.server), self.trainer.save(self.tensors[1])]
        self.switches = []  # the span of each update that changed the checkpoint
        self.aborts = []  # the spans in which every request may be aborted
        self.last_words = ""  # the reply to the last update
        self.lock = asyncio.Lock()
        with self.trainer.session() as session:
            self.has_sessions = session.is_open  # without them, only a pause keeps requests out

    @property
    def loaded(self):
        return len(self.switches) % 2

    def checkpoints_for(self, exchange):
        return versions_for(self.switches, exchange)

    def may_abort(self, exchange):
        return any(span.start < exchange.ended and exchange.sent < span.end for span in self.aborts)

    async def act(self, action):
        async with self.lock:
            if action in (*UPDATES, "buckets"):
                await self._switch_under_traffic(action)
            elif action == "update from an empty folder":
                if await self._update("disk", self.trainer.folder):
                    raise Fault("an update without weights was accepted", detail=self.last_words)
                self.events["updates that had to be refused"] += 1
            elif action == "update without a flush":  # to the same weights, so that no KV is stale
                await self._update("disk", self.folders[self.loaded], flush_cache=False)
            elif action == REFRESH:
                await self._in_a_pause("retract", self._refresh)
            else:
                await self._in_a_pause(action, lambda: asyncio.sleep(_PAUSE_SECONDS))

    async def _refresh(self):
        """The retracted requests go on afterwards, from nothing but their tokens."""
        releases = self.client.server.info["enable_memory_saver"]
        if releases:
            await self.client.call(self.trainer.release)
            await self.client.call(self.trainer.resume, "weights")
        if not await self._update("disk", self.folders[self.loaded]):
            raise Fault("an update in a retracting pause was refused", detail=self.last_words)
        if releases:
            await self.client.call(self.trainer.resume, "kv_cache", "cuda_graph")
            self.events[RELEASES] += 1

    async def switch_when_idle(self):
        if not await self._switch("disk"):
            raise Fault("an idle server refused an update", detail=self.last_words)

    async def _switch_under_traffic(self, kind):
        is_busy = bool(self.client.in_flight)
        if kind.endswith("pause") or (kind == "buckets" and not self.has_sessions):
            done = await self._in_a_pause("abort", lambda: self._switch(kind))
        else:
            done = await self._switch(kind)
        self.events[f"updates {'' if done else 'declined '}in mid-flight"] += is_busy

    async def _switch(self, kind):
        span, other = Span(), 1 - self.loaded
        if kind.endswith(("aborting", "buckets")):
            self.aborts.append(span)
        source = (self.folders if kind.startswith("disk") else self.tensors)[other]
        self.switches.append(span)  # it stands if the server dies before it can reply
        done = await self._update(kind, source, **UPDATES.get(kind, {}))
        span.close()
        if not done:
            self.switches.pop()
        return done

    async def _update(self, kind, source, **fields):
        senders = {"tensors": self.trainer.from_tensors, "buckets": self._send_buckets}
        send = senders.get(kind.partition(",")[0], self.trainer.from_path)
        response = await self.client.call(send, source, **fields)
        self.last_words = f"{kind}: HTTP {response.status_code} {response.text}"
        if response.status_code not in (200, 400):
            raise Fault("an update was neither done nor refused", detail=self.last_words)
        return response.ok

    def _send_buckets(self, tensors):
        """One is spoilt, refused and sent again. Only the first may find the server busy."""
        first, *others = buckets(tensors)
        with self.trainer.session():
            if not (response := self.trainer.from_bucket(first)).ok:
                return response
            spoilt = self.trainer.from_bucket({name: x / 0 for name, x in others[0].items()})
            responses = [self.trainer.from_bucket(bucket) for bucket in others]
        if spoilt.ok or not all(each.ok for each in responses):
            detail = " ".join(each.text for each in (spoilt, *responses))
            raise Fault("a bucket got the wrong reply", detail=detail)
        self.events["updates in buckets"] += 1
        return response

    async def _in_a_pause(self, mode, work):
        span = Span()
        if mode == "abort":
            self.aborts.append(span)
        await self.client.order("/pause_generation", {"mode": mode})
        try:
            return await work()
        finally:
            await self.client.order("/continue_generation", {})
            span.close()
            self.events["pauses"] += 1

"""What is timed. Every measurement draws new prompts, so none finds an earlier one in the cache."""

import asyncio
import re
import statistics
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import ClassVar

from benchmarks import goodput, shapes
from benchmarks.client import Client, Reply, connect, together
from benchmarks.errors import StepFailed
from benchmarks.floors import Card

# The targets are speed-ups over the published patch at this many streams, in bf16.
TARGET_STREAMS = 8

# The overlap scheduler runs one more step after a request's last token. This outlasts it.
_SETTLE_SECONDS = 0.03
_POLL_SECONDS = 0.005


@dataclass(frozen=True)
class ServerTraits:
    """Where a workload must allow for the server under test."""

    samples_at_once: int | None = None
    pool_entries_per_token: int = 1
    outgrows_its_pool: bool = False  # and then crashes


@dataclass(frozen=True)
class Workload(ABC):
    name: str
    target: float | None

    unit: ClassVar[str]
    higher_is_better: ClassVar[bool] = False
    is_repeated: ClassVar[bool] = True
    needed_flag: ClassVar[str | None] = None  # a server without it is spared the workload

    @abstractmethod
    async def measure(self, client: Client, traits: ServerTraits) -> float:
        """One repeat, in `unit`."""

    async def warm_up(self, client: Client) -> None:
        """Bring the server to the state in which the repeats start."""
        await client.flush_cache()

    def suits(self, flags: Sequence[str]) -> bool:
        return self.needed_flag in (None, *flags)

    def floor(self, card: Card, shape: shapes.Shape, streams: int) -> float | None:
        return None


@dataclass(frozen=True)
class Decode(Workload):
    """Time between tokens: the mean of one request, or a batch's median while all of it decodes."""

    requests: int
    prompt_tokens: int
    new_tokens: int

    unit = "ms a token"

    def prompts(self, client: Client) -> list[list[int]]:
        return [client.random_ids(self.prompt_tokens) for _ in range(self.requests)]

    async def measure(self, client: Client, traits: ServerTraits) -> float:
        replies = [Reply() for _ in range(self.requests)]
        await decode_together(client, self.prompts(client), self.new_tokens, replies)
        return 1e3 * (median_gap(replies) if len(replies) > 1 else mean_gap(replies[0]))

    def floor(self, card: Card, shape: shapes.Shape, streams: int) -> float:
        mean_context_tokens = self.prompt_tokens + self.new_tokens // 2
        return card.decode_ms(shape, self.requests * mean_context_tokens * streams)


async def decode_together(
    client: Client, prompts: list[list[int]], new_tokens: int, replies: list[Reply]
) -> None:
    """Fill `replies` from one batch."""
    pairs = zip(prompts, replies, strict=True)
    await together(client.generate(prompt, new_tokens, into=reply) for prompt, reply in pairs)


async def wait_for_tokens(replies: list[Reply], num_tokens: int) -> None:
    while any(len(reply.output_ids) < num_tokens for reply in replies):
        await asyncio.sleep(_POLL_SECONDS)


def mean_gap(reply: Reply) -> float:
    """Seconds a token, from the first chunk to the last."""
    if len(reply.arrivals) < 2:
        raise StepFailed("all tokens came in one chunk: start the server with --stream-interval 1")
    (start, tokens_at_start), (end, tokens_at_end) = reply.arrivals[0], reply.arrivals[-1]
    return (end - start) / (tokens_at_end - tokens_at_start)


def median_gap(replies: list[Reply]) -> float:
    """Median seconds between tokens, after the last prefill and before the first request ends."""
    all_started = max(reply.first_token_at for reply in replies)
    first_ended = min(reply.last_token_at for reply in replies)
    gaps: list[float] = []
    for reply in replies:
        for (start, tokens_before), (end, tokens_after) in pairwise(reply.arrivals):
            if all_started <= start and end <= first_ended:
                num_new = tokens_after - tokens_before
                gaps += [(end - start) / num_new] * num_new
    if not gaps:
        raise StepFailed(
            f"the {len(replies)} requests never decoded at the same time: "
            "the KV pool or --max-running-requests is too small"
        )
    return statistics.median(gaps)


@dataclass(frozen=True)
class Prefill(Workload):
    """Time to the first token on an idle server: the median of a few new prompts."""

    prompt_tokens: int
    num_prompts: int = 3

    unit = "ms"

    async def warm_up(self, client: Client) -> None:
        # A flush also empties torch's allocator, which the first prompt after it pays for.
        await super().warm_up(client)
        await self._first_token_seconds(client)

    async def measure(self, client: Client, traits: ServerTraits) -> float:
        seconds = [await self._first_token_seconds(client) for _ in range(self.num_prompts)]
        return 1e3 * statistics.median(seconds)

    def floor(self, card: Card, shape: shapes.Shape, streams: int) -> float:
        return card.prefill_ms(shape, self.prompt_tokens * streams)

    async def _first_token_seconds(self, client: Client) -> float:
        await asyncio.sleep(_SETTLE_SECONDS)
        reply = await client.generate(client.random_ids(self.prompt_tokens), 1)
        return reply.first_token_at - reply.sent_at


@dataclass(frozen=True)
class Chat(Workload):
    """Chats side by side on one system prompt. Each turn sends the whole history again."""

    chats: int
    turns: int
    shared_tokens: int
    turn_tokens: int
    new_tokens: int

    unit = "s"

    async def measure(self, client: Client, traits: ServerTraits) -> float:
        shared = client.random_ids(self.shared_tokens)
        start = time.perf_counter()
        await together(self._converse(client, shared) for _ in range(self.chats))
        return time.perf_counter() - start

    async def _converse(self, client: Client, history: list[int]) -> None:
        for _ in range(self.turns):
            history = history + client.random_ids(self.turn_tokens)
            history = history + (await client.generate(history, self.new_tokens)).output_ids


@dataclass(frozen=True)
class Samples(Workload):
    """Requests that share all of their prompt but its last token."""

    requests: int
    shared_tokens: int
    new_tokens: int

    unit = "s"

    def prompts(self, client: Client) -> list[list[int]]:
        shared = client.random_ids(self.shared_tokens)
        (first,) = client.random_ids(1)
        return [[*shared, (first + i) % client.vocab_size] for i in range(self.requests)]

    async def measure(self, client: Client, traits: ServerTraits) -> float:
        prompts = self.prompts(client)
        slots = asyncio.Semaphore(traits.samples_at_once or self.requests)

        async def sample(prompt: list[int]) -> None:
            async with slots:
                await client.generate(prompt, self.new_tokens)

        start = time.perf_counter()
        await together(sample(prompt) for prompt in prompts)
        return time.perf_counter() - start


@dataclass(frozen=True)
class LongContext(Decode):
    """Its prompt alone takes many seconds."""

    is_repeated = False


@dataclass(frozen=True)
class Penalised(Decode):
    async def measure(self, client: Client, traits: ServerTraits) -> float:
        client.penalties = {"frequency_penalty": 0.5}
        try:
            return await super().measure(client, traits)
        finally:
            client.penalties = {}


@dataclass(frozen=True)
class Stall(Workload):
    """A long prompt arrives among streams: their longest pause, or its own first token."""

    of_prompt: bool = False
    logprobs: bool = False  # whether the streams ask for them

    unit = "ms"

    async def measure(self, client: Client, traits: ServerTraits) -> float:
        replies = [Reply() for _ in range(8)]

        async def interrupt() -> Reply:
            await wait_for_tokens(replies, 16)
            return await client.generate(client.random_ids(4096), 1)

        streams = [
            client.generate(client.random_ids(256), 400, reply, self.logprobs) for reply in replies
        ]
        long, *_ = await together([interrupt(), *streams])
        waited = long.first_token_at - long.sent_at
        return 1e3 * (waited if self.of_prompt else longest_gap(replies, long.sent_at))


def longest_gap(replies: list[Reply], since: float) -> float:
    return max(
        b - a for reply in replies for (a, _), (b, _) in pairwise(reply.arrivals) if b > since
    )


@dataclass(frozen=True)
class Goodput(Workload):
    trial_seconds: float

    unit = "requests a second"
    higher_is_better = True
    is_repeated = False

    async def measure(self, client: Client, traits: ServerTraits) -> float:
        return await goodput.highest_rate(partial(goodput.keeps_up, client, self.trial_seconds))


@dataclass(frozen=True)
class Burst(Workload):
    """More tokens at once than the pool holds. What counts is that every request finishes."""

    requests: int
    prompt_tokens: int
    new_tokens: int

    unit = "s"
    is_repeated = False

    async def measure(self, client: Client, traits: ServerTraits) -> float:
        prompts = [client.random_ids(self.prompt_tokens) for _ in range(self.requests)]
        start = time.perf_counter()
        await together(client.generate(prompt, self.new_tokens) for prompt in prompts)
        return time.perf_counter() - start


@dataclass(frozen=True)
class Reasoning(Workload):
    """Long answers, all asked for at once, of a server that may run them all."""

    requests: int
    prompt_tokens: int = 128
    new_tokens: int = 1280

    unit = "s"
    is_repeated = False

    def suits(self, flags: Sequence[str]) -> bool:
        limits = re.findall(r"--max-running-requests[ =](\d+)", " ".join(flags))
        return not limits or int(limits[-1]) >= self.requests

    async def measure(self, client: Client, traits: ServerTraits) -> float:
        at_once = self.requests
        if traits.outgrows_its_pool:
            pool_tokens = await Pool("pool", None).measure(client, traits)
            at_once = max(int(pool_tokens) // (self.prompt_tokens + self.new_tokens), 1)
        slots = asyncio.Semaphore(at_once)

        async def answer() -> None:
            async with slots:
                await client.generate(client.random_ids(self.prompt_tokens), self.new_tokens)

        start = time.perf_counter()
        await together(answer() for _ in range(self.requests))
        return time.perf_counter() - start


@dataclass(frozen=True)
class Pool(Workload):
    """How many tokens the KV pool holds."""

    unit = "tokens"
    higher_is_better = True
    is_repeated = False

    async def measure(self, client: Client, traits: ServerTraits) -> float:
        entries: int = (await client.server_info())["max_total_num_tokens"]
        return entries // traits.pool_entries_per_token


def near(speed_up: float) -> float:
    """The target that keeps a measured speed-up, to within 2%."""
    return round(0.98 * speed_up, 3)


# In the order in which they run: `burst` is last because it crashes the published patch.
WORKLOADS: dict[str, Workload] = {
    workload.name: workload
    for workload in (
        Pool("pool", near(1.91)),
        Decode("decode-1", near(1.22), requests=1, prompt_tokens=512, new_tokens=128),
        Decode("decode-1-long", near(1.20), requests=1, prompt_tokens=4096, new_tokens=64),
        Prefill("prefill-128", near(1.16), prompt_tokens=128, num_prompts=15),
        Prefill("prefill-2048", near(1.12), prompt_tokens=2048),
        Decode("decode-4", near(1.19), requests=4, prompt_tokens=512, new_tokens=128),
        Decode("decode-8", near(1.16), requests=8, prompt_tokens=512, new_tokens=128),
        Penalised("decode-8-penalty", None, requests=8, prompt_tokens=512, new_tokens=128),
        Decode("decode-32", near(1.07), requests=32, prompt_tokens=512, new_tokens=128),
        Chat(
            "chat", near(4.9), chats=8, turns=5, shared_tokens=1024, turn_tokens=96, new_tokens=48
        ),
        Samples("samples", near(10.1), requests=32, shared_tokens=2048, new_tokens=128),
        Stall("stall", near(10.1)),
        Stall("stall-first-token", 1.0, of_prompt=True),
        Stall("stall-logprobs", 9.0, logprobs=True),
        Goodput("goodput", None, trial_seconds=12),
        LongContext("decode-1-20k", None, requests=1, prompt_tokens=20_480, new_tokens=64),
        LongContext("full-8", None, requests=8, prompt_tokens=4096, new_tokens=170),
        Reasoning("reasoning", None, requests=32),
        Reasoning("reasoning-128", None, requests=128),
        Burst("burst", None, requests=48, prompt_tokens=1024, new_tokens=16),
    )
}


async def warm_up_server(client: Client) -> None:
    """Send short batches of each size on a shared prefix, so that kernels compile untimed."""
    shared = client.random_ids(64)
    for batch_size in (1, 2, 4, 8, 16, 32):
        prompts = [shared + client.random_ids(17) for _ in range(batch_size)]
        await together(client.generate(prompt, 3) for prompt in prompts)


def run_workload(
    name: str, url: str, *, vocab_size: int = shapes.VOCAB_SIZE, timeout: float = 120.0
) -> float:
    """Measure one workload once on a running server. Raises unless every request finishes."""

    async def measure() -> float:
        async with connect(url, vocab_size) as client:
            await WORKLOADS[name].warm_up(client)
            return await WORKLOADS[name].measure(client, ServerTraits())

    return asyncio.run(asyncio.wait_for(measure(), timeout))

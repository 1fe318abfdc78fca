"""The highest rate of random arrivals that a server answers in good time."""

import asyncio
from collections.abc import Awaitable, Callable
from itertools import pairwise

import numpy as np

from benchmarks.client import Client, Reply, together

MAX_GAP_SECONDS = 0.15
MAX_FIRST_TOKEN_SECONDS = 2.0
RATES = (0.25, 16.0)  # requests a second: where the search starts
_HALVINGS = 6
_PROMPT_TOKENS = (64, 2048)
_NEW_TOKENS = (32, 256)


def draw_arrivals(rate: float, seconds: float) -> list[tuple[float, int, int]]:
    """Each request's time, prompt length and output length. Every server gets the same.

    The lengths are spread evenly on a log scale, so that a short trial has no lucky mix.
    """
    count, random = max(round(rate * seconds), 2), np.random.default_rng(0)
    times = np.sort(random.uniform(0, count / rate, count))
    prompts, outputs = (
        random.permutation(np.geomspace(*ends, count).round().astype(int)).tolist()
        for ends in (_PROMPT_TOKENS, _NEW_TOKENS)
    )
    return list(zip((times - times[0]).tolist(), prompts, outputs, strict=True))


def is_in_time(replies: list[Reply]) -> bool:
    gaps = [b - a for reply in replies for (a, _), (b, _) in pairwise(reply.arrivals)]
    waits = [reply.first_token_at - reply.sent_at for reply in replies]
    gap, wait = (np.percentile(values or [0.0], 99) for values in (gaps, waits))
    return bool(gap < MAX_GAP_SECONDS and wait < MAX_FIRST_TOKEN_SECONDS)


async def keeps_up(client: Client, seconds: float, rate: float) -> bool:
    async def arrive(time: float, prompt_tokens: int, new_tokens: int) -> Reply:
        prompt = client.random_ids(prompt_tokens)
        await asyncio.sleep(time)
        return await client.generate(prompt, new_tokens)

    return is_in_time(await together(arrive(*each) for each in draw_arrivals(rate, seconds)))


async def highest_rate(passes: Callable[[float], Awaitable[bool]]) -> float:
    """By halving, on a log scale, to within 7%. It is 0 if no rate that was tried passes."""
    (low, high), best = RATES, 0.0
    for _ in range(_HALVINGS):
        rate = (low * high) ** 0.5
        if await passes(rate):
            low = best = rate
        else:
            high = rate
    return best

"""Ways for requests to pass through the scheduler, on any device.

Each checks that its event really happened, and returns the completions to compare.
They size themselves to the server's pages, chunks and pool; `SMALL_POOL` keeps them short.
"""

import random

from support.checkpoints import SHAPE
from support.parity import assert_matches, random_prompt

# Admit more than the pool can finish, so that requests are retracted.
SMALL_POOL = "--schedule-conservativeness 0.01 --max-total-tokens"
END = SHAPE["eos_token_id"]


def alone(server, rng):
    completion = server.generate(random_prompt(rng, 21), 12)
    assert len(completion.logprobs) == 20 + 12
    assert (completion.meta["prompt_tokens"], completion.meta["completion_tokens"]) == (21, 12)
    return [completion]


def batch(server, rng):
    """Sizes that no graph has, so that a GPU pads them."""
    completions = []
    for lengths in ((1, 2, 17), (3, 16, 9, 5, 15)):
        completions += server.generate_batch([random_prompt(rng, n) for n in lengths], 9)
    return completions


def prefix_hit(server, rng):
    page = server.info["page_size"]
    shared = random_prompt(rng, 200)
    first = server.generate(shared, 2)
    again = server.generate(shared, 8, score_from=199)
    branches = [shared[:150] + random_prompt(rng, n) for n in (7, 30, 11)]
    branched = server.generate_batch(branches, 8, score_from=150)
    reused = [0, 0] if server.info["disable_radix_cache"] else [199, 150]
    assert again.meta["cached_tokens"] == reused[0] // page * page
    assert {c.meta["cached_tokens"] for c in branched} == {reused[1] // page * page}
    return [first, again, *branched]


def chunks(server, rng):
    chunk = server.info["chunked_prefill_size"]
    lengths = (chunk - 1, chunk, chunk + 1, 2 * chunk + 5)
    completions = server.generate_batch([random_prompt(rng, n) for n in lengths], 4)
    assert [len(c.logprobs) for c in completions] == [n - 1 + 4 for n in lengths]
    return completions


def retraction(server, rng):
    """The requests may stop early: sglang can reserve the whole output of one that may not."""
    prompts = [random_prompt(rng, server.pool_tokens // 20 + i) for i in range(12)]
    new_tokens = server.pool_tokens // 8
    sampling = {"max_new_tokens": new_tokens, "temperature": 0}
    completions = server.generate_at_once(prompts, new_tokens, sampling_params=sampling)
    assert any(c.meta["num_retractions"] for c in completions)
    assert all(len(c.output) == new_tokens or c.output[-1] == END for c in completions)
    return completions


def more_than_the_pool_holds(server, rng):
    prompts = [random_prompt(rng, server.pool_tokens // 5 + i) for i in range(12)]
    completions = server.generate_at_once(prompts, 3)
    assert {len(c.output) for c in completions} == {3}
    return completions


ALL = [alone, batch, prefix_hit, chunks, retraction, more_than_the_pool_holds]


def check(scenario, server, reference, tolerance):
    server.flush()
    assert_matches(reference, scenario(server, random.Random(scenario.__name__)), tolerance)
    server.assert_idle()

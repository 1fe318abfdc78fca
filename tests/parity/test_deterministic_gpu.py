"""With --enable-deterministic-inference, a result does not depend on how it was scheduled."""

import random

import pytest

from support.fleet import Setup, serving
from support.parity import BFLOAT16, assert_matches, random_prompt

pytestmark = pytest.mark.gpu

FLAGS = "--enable-deterministic-inference --attention-backend"


SETUPS = [
    Setup(f"deterministic-{name}{'-drafted' * bool(draft)}", 8, f"{FLAGS} {name} {draft}")
    for name in ("fa3", "triton")
    for draft in ("", "--speculative-algorithm NGRAM")  # which stands aside in some of the steps
]


@serving(*SETUPS)
def test_bit_identical(served):
    server, reference = served
    rng = random.Random(0)
    prompt = random_prompt(rng, 2 * server.info["chunked_prefill_size"] + 41)
    alone = server.generate(prompt, 24)
    assert_matches(reference, [alone], BFLOAT16)

    hit = server.generate(prompt, 24, score_from=200)
    assert hit.meta["cached_tokens"] > 0
    assert (hit.output, hit.logprobs) == (alone.output, alone.logprobs[200:])

    for others in ([40], [3, 90, 17, 150]):  # they also move the edges of its chunks
        server.flush()
        prompts = [random_prompt(rng, num_tokens) for num_tokens in others]
        batched = server.generate_batch([*prompts, prompt], 24)[-1]
        assert (batched.output, batched.logprobs) == (alone.output, alone.logprobs)

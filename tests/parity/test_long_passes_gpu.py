"""In a long pass, only the last stream attends in the last layer. Every token's score shows it."""

import random

import pytest
import torch

from support.fleet import Setup, serving
from support.fp8 import FP8, round_kv
from support.parity import BFLOAT16, assert_matches, random_prompt

pytestmark = pytest.mark.gpu

LONG = "--attention-backend fa3 --chunked-prefill-size 512 --cuda-graph-bs-prefill 32 256"


@serving(Setup("long", 8, LONG), Setup("long-e4m3", 8, f"{LONG} --kv-cache-dtype fp8_e4m3"))
def test_matches_the_reference(served):
    """In a graph, beside short prompts, after a chunk, and after a cached prefix."""
    server, reference = served
    tolerance, rng = BFLOAT16, random.Random(0)
    if server.info["kv_cache_dtype"] == "fp8_e4m3":
        reference, tolerance = round_kv(reference, torch.float8_e4m3fn, queries_too=True), FP8
    for lengths in ([256], [5, 301, 2], [803]):
        prompts = [random_prompt(rng, length) for length in lengths]
        assert_matches(reference, server.generate_batch(prompts, 4), tolerance)
    longer = server.generate_batch([prompts[0] + random_prompt(rng, 270)], 4, score_from=810)
    assert longer[0].meta["cached_tokens"] == 800
    assert_matches(reference, longer, tolerance)
    server.assert_idle()

"""The hierarchical cache moves whole wide slots to host memory and back."""

import random

import pytest

from support.fleet import Setup, serving
from support.parity import BFLOAT16, assert_matches, random_prompt

pytestmark = pytest.mark.gpu

# A slot as wide as the 8B shape's at n=8.
HOST_CACHE = Setup(
    "host-cache",
    8,
    "--enable-hierarchical-cache --hicache-size 1 --max-total-tokens 512",
    config={"num_attention_heads": 8, "num_key_value_heads": 8},
)
TOKEN_BYTES = 8 * 2 * 2 * 8 * 128 * 2  # rows, layers, K and V, heads, head, bfloat16


@serving(HOST_CACHE)
def test_an_evicted_prefix_comes_back(served):
    server, reference = served
    rng = random.Random(0)
    prefix = random_prompt(rng, 160)
    server.generate(prefix, 1)
    for _ in range(6):
        server.generate(random_prompt(rng, 200), 4)
    completion = server.generate(prefix + random_prompt(rng, 21), 12, score_from=160)
    assert completion.meta["cached_tokens_details"]["host"] == 160
    assert_matches(reference, [completion], BFLOAT16)
    host_tokens = server.metric("hicache_host_total_tokens")
    assert abs(host_tokens - 1e9 / TOKEN_BYTES) <= server.info["page_size"]

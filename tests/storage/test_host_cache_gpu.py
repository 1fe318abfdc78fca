"""The hierarchical cache moves whole wide slots to host memory and back."""

import random
import time

import pytest

from support import late_graphs
from support.fleet import Setup, serving
from support.parity import BFLOAT16, assert_matches, random_prompt
from support.release import release

pytestmark = pytest.mark.gpu

# A slot as wide as the 8B shape's at n=8.
HOST_CACHE = Setup(
    "host-cache",
    8,
    "--enable-hierarchical-cache --hicache-size 1 --max-total-tokens 512",
    config={"num_attention_heads": 8, "num_key_value_heads": 8},
)
SIZED_BY_THE_POOL = (
    "--hicache-ratio 4" if release().startswith("0.") else "--hicache-host-memory-fraction 0.5"
)
LATE_STEPS = Setup(
    "host-cache-late-steps",
    8,
    HOST_CACHE.flags.replace("--hicache-size 1", SIZED_BY_THE_POOL),
    env={"SGLANG_TEST_PRELUDE": late_graphs.__file__},
)
PAGE = 16
TOKEN_BYTES = 8 * 2 * 2 * 8 * 128 * 2  # rows, layers, K and V, heads, head, bfloat16


def evict_all(server, rng):
    for _ in range(4):
        server.generate(random_prompt(rng, 200), 1)


@serving(HOST_CACHE)
def test_an_evicted_prefix_comes_back(served):
    server, reference = served
    rng = random.Random(0)
    prefix = random_prompt(rng, 160)
    server.generate(prefix, 1)
    evict_all(server, rng)
    completion = server.generate(prefix + random_prompt(rng, 21), 12, score_from=160)
    assert completion.meta["cached_tokens_details"]["host"] == 160
    assert_matches(reference, [completion], BFLOAT16)
    host_tokens = server.metric("hicache_host_total_tokens")
    assert abs(host_tokens - 1e9 / TOKEN_BYTES) <= server.info["page_size"]


@serving(LATE_STEPS)
def test_a_page_goes_to_the_host_with_its_last_token(served):
    """The output fills the page, whose last KV comes from the step after the request's end."""
    server, reference = served
    rng = random.Random(1)
    stops = {"temperature": 0, "min_new_tokens": 3, "stop_token_ids": [7], "logit_bias": {7: 99}}
    bodies = [
        {"input_ids": random_prompt(rng, PAGE - 4), "sampling_params": stops} for _ in range(3)
    ]
    pages = [
        body["input_ids"] + server.post("/generate", body).json()["output_ids"] for body in bodies
    ]
    evict_all(server, rng)
    completions = [server.generate(page + random_prompt(rng, 9), 2, PAGE) for page in pages]
    assert [each.meta["cached_tokens_details"]["host"] for each in completions] == [PAGE] * 3
    assert_matches(reference, completions, BFLOAT16)


@serving(LATE_STEPS)
def test_a_finished_request_does_not_write_into_a_loaded_page(served):
    """The page is asked for during a stream's last step, and loaded where the stream's KV was."""
    server, reference = served
    rng = random.Random(2)
    pages = [random_prompt(rng, PAGE) for _ in range(3)]
    for page in pages:
        server.generate([*page, 1], 1)
    evict_all(server, rng)
    completions = []
    for page in pages:
        body = {"input_ids": random_prompt(rng, 5), "stream": True}
        body["sampling_params"] = {"max_new_tokens": 4, "ignore_eos": True}
        with server.post("/generate", body, stream=True) as response:
            lines = filter(None, response.iter_lines(chunk_size=None))
            for _ in range(3):
                next(lines)
            time.sleep(0.01)
            completions.append(server.generate([*page, 2], 4, score_from=-1))
    assert [each.meta["cached_tokens_details"]["host"] for each in completions] == [PAGE] * 3
    assert_matches(reference, completions, BFLOAT16)

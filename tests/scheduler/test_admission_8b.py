"""The 8B shape at n=8, with dummy weights, at the edges of an 80 GB card."""

import math
import random

import psutil
import pytest

from benchmarks.shapes import QWEN3_8B, VOCAB_SIZE
from benchmarks.workloads import run_workload
from support.host_cost import HostCost
from support.launching import published_flags
from support.server import Server, generate_body

pytestmark = pytest.mark.gpu_8b

DUMMY = "--load-format dummy --skip-tokenizer-init"


@pytest.fixture(scope="module")
def host_cost(tmp_path_factory):
    return HostCost(tmp_path_factory.mktemp("cost") / "site")


@pytest.fixture(scope="module", params=["default", "published", "large_chunks"])
def server(request, tmp_path_factory, host_cost):
    folder = tmp_path_factory.mktemp(request.param)
    chosen = {"published": published_flags(), "large_chunks": "--chunked-prefill-size 8192"}
    flags = f"{DUMMY} {chosen.get(request.param, '')}"
    model = QWEN3_8B.write(folder / "model", 8)
    with Server(model, folder, flags, device="cuda", env=host_cost.env) as server:
        overridden = "using --chunked-prefill-size 2048 instead of" in server.log
        assert overridden == (request.param != "default")
        yield server


def random_ids(rng, num_tokens):
    return [rng.randrange(VOCAB_SIZE) for _ in range(num_tokens)]


def resident_bytes(server):
    parent = psutil.Process(server.process.pid)
    return sum(process.memory_info().rss for process in [parent, *parent.children(recursive=True)])


def test_a_burst_finishes(server):
    print(f"{run_workload('burst', server.url)} s, a pool of {server.pool_tokens} tokens")
    server.assert_idle()


def test_256_requests_at_once(server):
    rng = random.Random(0)
    shared = random_ids(rng, 256)
    server.generate(shared, 1)
    prompts = [shared + random_ids(rng, 1 + i % 7) for i in range(256)]
    for completion in server.generate_at_once(prompts, 24, score_from=-1):
        assert len(completion.output) == 24
        assert all(map(math.isfinite, completion.logprobs))
    server.assert_idle()


def test_prompts_up_to_the_whole_pool(server):
    """One prompt that grows, so that the prefix cache spares most of the work."""
    server.flush()
    longest, page = server.longest_prompt, server.info["page_size"]
    assert server.pool_tokens - 2 * page <= longest < 131072
    ids = random_ids(random.Random(1), longest + 1)

    refusal = server.post("/generate", generate_body(ids, 1))
    assert refusal.status_code == 400
    assert str(longest) in refusal.text

    most = ids[: math.ceil(0.9 * server.pool_tokens)]
    server.generate(most[: len(most) // 10], 1)
    before = resident_bytes(server)
    scored = server.generate(most, 2)
    assert len(scored.logprobs) == len(most) + 1
    assert all(map(math.isfinite, scored.logprobs))
    assert resident_bytes(server) - before < 8192 * len(most)  # its KV is 1.2 MB a token

    last = server.generate(ids[:longest], None, score_from=-1)
    assert last.meta["finish_reason"]["type"] == "length"
    assert 0 < len(last.output) < 2 * page
    server.assert_idle()


def test_host_work_a_token_does_not_grow_with_the_prompt(server, host_cost):
    host_cost.assert_flat(server, random.Random(2), usual_tokens=512)

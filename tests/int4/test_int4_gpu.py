"""4-bit KV under CUDA graphs, on each backend."""

import random

import pytest

from support import int4, scenarios, windows
from support.commands import scale_seq
from support.fleet import Setup, serving
from support.parity import assert_matches, gap, random_prompt
from support.reference import Reference, SwappedStreams
from support.soak.plans import SOFTER

pytestmark = pytest.mark.gpu


class Packed(Setup):
    def reference(self, server):
        return int4.round_kv(Reference(server.model))


def setup(name, streams, flags="", env=None, **config):
    flags = f"{int4.FLAG} {scenarios.SMALL_POOL} 2048 {flags}"
    return Packed(f"int4-{name}", streams, flags, env or {}, SOFTER | config)


CASCADE = {"SGLANG_SCALE_SEQ_CASCADE": "on"}
FA3 = setup("fa3", 2, "--page-size 16", CASCADE)
LONG = setup("long", 8, "--chunked-prefill-size 512", CASCADE)
DETERMINISTIC = setup("deterministic", 2, "--enable-deterministic-inference --page-size 16")
OTHERS = (
    setup("triton", 3, "--attention-backend triton --page-size 1", head_dim=64),
    setup("window", 2, "--page-size 16", **windows.window(37, 1, 0)),
    setup("host-cache", 2, "--page-size 16 --enable-hierarchical-cache --hicache-ratio 2"),
)


@serving(FA3, DETERMINISTIC, *OTHERS)
@pytest.mark.parametrize("scenario", scenarios.ALL, ids=lambda scenario: scenario.__name__)
def test_matches_the_rounding_reference(served, scenario):
    server, reference = served
    if scenario is scenarios.prefix_hit and windows.pool_tokens(server):
        scenario = windows.reuse  # what has left the window may be gone from the cache
    scenarios.check(scenario, server, reference, int4.ON_GPU)


@serving(FA3)
def test_graphs_run_and_a_swap_is_told_apart(served):
    server, _ = served
    before, completions = server.graph_replays(), scenarios.batch(server, random.Random(0))
    assert all(now > then for now, then in zip(server.graph_replays(), before, strict=True))
    swapped = gap(int4.round_kv(SwappedStreams(server.model)), completions)
    assert swapped.mean > 3 * int4.ON_GPU.mean
    assert "KL divergence" in scale_seq("verify", server.model, "--url", server.url).stdout


@serving(LONG)
def test_long_prefills_beside_short_ones(served, rng):
    server, reference = served
    prompts = [random_prompt(rng, size) for size in (1100, 7, 90, 3)]
    assert_matches(reference, server.generate_batch(prompts, 8), int4.ON_GPU)


@serving(LONG)
def test_many_samples_of_one_prompt(served, rng):
    """Enough for FA3 to take the prefix, and then too few."""
    server, reference = served
    shared = random_prompt(rng, 200)
    server.generate(shared, 1)
    for count in (16, 3):
        prompts = [shared + random_prompt(rng, 2) for _ in range(count)]
        assert_matches(reference, server.generate_batch(prompts, 12, -1), int4.ON_GPU)
    assert "cascade attention is reading shared prefixes once" in server.log


@serving(DETERMINISTIC)
def test_deterministic_mode_ignores_the_batch(served, rng):
    server, _ = served
    prompts = [random_prompt(rng, size) for size in (150, 7, 90)]
    together = server.generate_batch(prompts, 8)
    server.flush()
    assert [server.generate(each, 8).logprobs for each in prompts] == [c.logprobs for c in together]

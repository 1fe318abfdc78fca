"""Sliding windows in bfloat16, on both backends, through graphs and beside the other features."""

import random
from dataclasses import dataclass

import pytest
import torch

from support import drafts, mixing, scenarios, soak, speculation, windows
from support.fleet import GPU_FLAGS, Setup, serving
from support.fp8 import FP8, round_kv
from support.parity import BFLOAT16, assert_matches, gap, random_prompt
from support.server import Server
from support.windows import window

pytestmark = pytest.mark.gpu

FLAGS = f"{scenarios.SMALL_POOL} 1024 {windows.TIGHT} --enable-return-hidden-states"
EAGER = "--cuda-graph-backend-decode disabled --cuda-graph-backend-prefill disabled"
ENV = soak.ENV | windows.OFTEN  # which asks for the cascade


def setup(name, streams, config, flags=""):
    flags = f"--attention-backend {name.partition('-')[0]} {FLAGS} {flags}"
    return Setup(f"window-{name}", streams, flags, env=ENV, config=config)


@dataclass(eq=False)
class Drafted(Setup):
    def start(self, folder):
        model = drafts.write_target(folder / "model", self.streams, **self.config)
        flags = f"{GPU_FLAGS} {drafts.prepare('NGRAM', folder / 'draft')} {self.flags}"
        return Server(model, folder, flags, device="cuda", env=speculation.ALWAYS | soak.ENV)


# No window is a multiple of n or of the page. Some are longer than a tile of keys.
CASCADING = [
    setup("fa3-n8", 8, window(301, 0, 1)),
    setup("triton-n3", 3, window(22, 1, 0), "--page-size 4"),
]
MIXING = [
    setup("fa3-n2-every-layer", 2, window(9, 1, 1), "--page-size 16 --enable-mixed-chunk"),
    setup("triton-n8-every-layer", 8, window(301, 1, 1), "--enable-mixed-chunk"),
]
SETUPS = [
    *CASCADING,
    *MIXING,
    setup("fa3-n4-eager", 4, window(41, 1, 0), f"{EAGER} --page-size 1 --disable-radix-cache"),
]
DETERMINISTIC = [
    setup(f"{name}-deterministic", 8, window(301, 1, 0), "--enable-deterministic-inference")
    for name in ("fa3", "triton")
]


@serving(*SETUPS)
@pytest.mark.parametrize("scenario", windows.SCENARIOS)
def test_matches_the_reference(served, scenario):
    server, reference = served
    scenarios.check(scenario, server, reference, BFLOAT16)


@serving(*CASCADING, *MIXING)
def test_padded_batches_replay_graphs(served):
    server, reference = served
    before = server.graph_replays()
    scenarios.check(scenarios.batch, server, reference, BFLOAT16)
    assert all(now > then for now, then in zip(server.graph_replays(), before, strict=True))


@serving(MIXING[0], CASCADING[1])
def test_the_comparison_sees_one_row_more(served):
    server, _ = served
    found = gap(windows.OneRowMore(server.model), windows.some_completions(server))
    assert found.largest > 2 * BFLOAT16.largest


@serving(*MIXING)
def test_decoding_beside_a_long_prompt(served):
    mixing.check_decoding_beside_a_long_prompt(*served, BFLOAT16)


@serving(*CASCADING)
def test_the_full_layers_cascade(served):
    server, reference = served
    rng = random.Random(0)
    prefix = random_prompt(rng, 128)
    server.generate(prefix, 1)
    prompts = [prefix + random_prompt(rng, 1 + i) for i in range(5)]
    completions = server.generate_batch(prompts, 50, score_from=-1)
    assert {completion.meta["cached_tokens"] for completion in completions} == {128}
    assert_matches(reference, completions, BFLOAT16)
    assert "cascade attention is reading shared prefixes once" in server.log


@serving(*DETERMINISTIC)
def test_bit_identical(served):
    server, reference = served
    rng = random.Random(0)
    prompt = random_prompt(rng, 2 * server.info["chunked_prefill_size"] + 41)
    alone = server.generate(prompt, 60)
    assert_matches(reference, [alone], BFLOAT16)
    server.flush()
    others = [random_prompt(rng, num_tokens) for num_tokens in (3, 90, 17)]
    batched = server.generate_batch([*others, prompt], 60)[-1]
    assert (batched.output, batched.logprobs) == (alone.output, alone.logprobs)


@serving(setup("fa3-fp8", 2, window(37, 1, 0), "--page-size 16 --kv-cache-dtype fp8_e4m3"))
def test_fp8_kv(served):
    server, reference = served
    rounded = round_kv(reference, torch.float8_e4m3fn, queries_too=True)
    assert_matches(rounded, windows.some_completions(server), FP8)


@serving(Drafted("window-ngram", 4, "--page-size 16", config=window(41, 1, 0)))
def test_speculation(served):
    speculation.check_every_accepted_length(*served, BFLOAT16)


HOST_CACHE = "--enable-hierarchical-cache --hicache-size 1 --max-total-tokens 512"


@serving(setup("fa3-host-cache", 8, window(301, 1, 0), HOST_CACHE))
def test_a_prefix_comes_back_from_the_host(served):
    server, reference = served
    rng = random.Random(0)
    prefix = random_prompt(rng, 160)
    for prompt in (prefix, *(random_prompt(rng, 200) for _ in range(6))):
        server.generate(prompt, 2)
    completion = server.generate(prefix + random_prompt(rng, 21), 12, score_from=160)
    assert completion.meta["cached_tokens_details"]["host"] == 160
    assert_matches(reference, [completion], BFLOAT16)


@serving(setup("fa3-soak", 4, window(61, 0, 1), f"{soak.FLAGS['cuda']} --enable-mixed-chunk"))
def test_short_soak(served):
    soak.short_soak(served[0], num_requests=400, seed=1)

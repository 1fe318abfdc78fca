"""Adapters in bfloat16: through graphs, the cascade, FP8, the host cache and the memory saver."""

import random

import pytest

from support import adapters, mixing, quantised, scenarios
from support.adapters import NAMES, Adapter, Mixed
from support.colocated import SAVER, Colocated
from support.fleet import GPU_FLAGS, Setup, serving
from support.fp8 import FP8, round_weights
from support.parity import BFLOAT16, assert_matches, gap, random_prompt
from support.reference import Reference
from support.server import ADMIN, Server

pytestmark = pytest.mark.gpu


class Adapted(adapters.AtStart, Setup):
    pass


class FourBits(Setup):
    def start(self, folder):
        recipe = quantised.compressed(quantised.w4a16(128))
        model = quantised.write(folder / "model", recipe, self.streams)
        flags = f"{GPU_FLAGS} {adapters.prepare(quantised.plain_twin(model))}"
        return Server(model, folder, flags, device="cuda")

    def reference(self, server):
        return Mixed(Reference(quantised.plain_twin(server.model)))


POOL = f"{scenarios.SMALL_POOL} 1024"
CASCADE = {"SGLANG_SCALE_SEQ_CASCADE": "on"}
IN_GRAPHS = Adapted("graphs", 8, f"--attention-backend fa3 {POOL}", ADMIN | CASCADE)
EAGER = Adapted(
    "eager",
    3,
    f"--attention-backend triton {POOL} --enable-mixed-chunk --enable-hierarchical-cache "
    "--hicache-size 1 --cuda-graph-backend-decode disabled --cuda-graph-backend-prefill disabled",
    ADMIN | CASCADE,
)
IN_FP8 = Adapted("fp8", 2, "--page-size 16 --quantization fp8")
FOR_TRAINING = Adapted("deterministic", 8, f"--enable-deterministic-inference {SAVER}", ADMIN)


@serving(IN_GRAPHS, EAGER)
@pytest.mark.parametrize("scenario", scenarios.ALL)
def test_mixed_batches_match_the_merged_models(served, scenario):
    server, mixed = served
    scenarios.check(scenario, adapters.mixing(server), mixed, BFLOAT16)


@serving(IN_GRAPHS, EAGER)
def test_the_cascade_and_the_cache_share_no_kv(served):
    adapters.check_no_kv_is_shared(*served, BFLOAT16)
    assert "cascade attention is reading shared prefixes once" in served[0].log


@serving(IN_GRAPHS, EAGER)
def test_more_adapters_than_slots(served, tmp_path):
    adapters.check_more_adapters_than_slots(served[0], tmp_path, BFLOAT16)


@serving(IN_GRAPHS)
def test_graphs_replay_with_an_adapter_and_without(served):
    server, mixed = served
    rng = random.Random(0)
    for name in ("wide", None, "thin", None):
        before = server.graph_replays()
        prompts = [random_prompt(rng, length) for length in (3, 9, 14)]
        completions = server.generate_batch(prompts, 8, lora_path=name)
        assert_matches(mixed.by_name[name], completions, BFLOAT16)
        assert all(now > then for now, then in zip(server.graph_replays(), before, strict=True))


@serving(EAGER)
def test_mixed_chunks(served):
    server, mixed = served
    mixing.check_decoding_beside_a_long_prompt(adapters.mixing(server), mixed, BFLOAT16)


@serving(EAGER)
def test_a_prefix_comes_back_from_the_host_for_its_own_adapter(served):
    server, mixed = served
    server.flush()
    rng = random.Random(0)
    prefix = random_prompt(rng, 160)
    server.generate(prefix, 1, lora_path="wide")
    for _ in range(6):
        server.generate(random_prompt(rng, 300), 4)
    for name, num_cached in (("thin", 0), ("wide", 160)):
        completion = server.generate([*prefix, 1, 2], 12, score_from=160, lora_path=name)
        assert completion.meta["cached_tokens"] == num_cached
        assert_matches(mixed.by_name[name], [completion], BFLOAT16)
    assert completion.meta["cached_tokens_details"]["host"] == 160


@serving(IN_FP8)
def test_adapters_beside_fp8_weights(served):
    server, _ = served
    rng, base = random.Random(0), round_weights(Reference(server.model))
    ways = (scenarios.batch, scenarios.prefix_hit, scenarios.chunks)
    completions = [c for scenario in ways for c in scenario(adapters.mixing(server), rng)]
    assert_matches(Mixed(base, Adapter.put_beside), completions, FP8)
    assert gap(base, completions).largest > 2 * FP8.largest


@serving(FourBits("w4a16", 4))
def test_adapters_beside_4_bit_weights(served):
    server, mixed = served
    for scenario in (scenarios.batch, scenarios.chunks):
        scenarios.check(scenario, adapters.mixing(server), mixed, BFLOAT16)


@serving(FOR_TRAINING)
def test_bit_identical_whichever_adapters_share_the_batch(served):
    server, mixed = served
    rng = random.Random(0)
    prompts = [random_prompt(rng, length) for length in (40, 150, 3, 90)]
    together = server.generate_batch(prompts, 16, lora_path=NAMES)
    server.flush()
    for name, batched in zip(NAMES, together, strict=True):
        alone = server.generate(batched.prompt, 16, lora_path=name)
        assert_matches(mixed.by_name[name], [alone], BFLOAT16)
        assert (batched.output, batched.logprobs) == (alone.output, alone.logprobs)


@serving(FOR_TRAINING)
def test_adapters_outlive_a_release_and_an_update(served, tmp_path):
    """It is the server's last test, since it leaves other weights."""
    adapters.check_a_trainers_step(Colocated(served[0], tmp_path, BFLOAT16))

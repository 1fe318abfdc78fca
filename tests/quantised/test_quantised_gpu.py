"""sglang's kernels give a quantised checkpoint's dequantised model."""

import random
from dataclasses import dataclass

import pytest

from support import quantised, scenarios, speculation
from support.commands import scale_seq
from support.fleet import GPU_FLAGS, Setup, serving
from support.fp8 import FP8, round_inputs, round_kv
from support.nodes import TwoNodes
from support.parity import BFLOAT16, Gap, assert_matches, gap
from support.quantised import BLOCKS, E4M3, EVERY_KERNEL, FP8_MIX, W4, W4_MIX, Recipe, plain_twin
from support.reference import Reference, SwappedStreams
from support.server import Server

pytestmark = pytest.mark.gpu

CASCADE = {"SGLANG_SCALE_SEQ_CASCADE": "on"}
# The fleet's other servers come and go, and sglang wants the ranks equally free.
UNEVEN = {"SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK": "0"}


@dataclass(eq=False)
class Quantised(Setup):
    recipe: Recipe | None = None
    tolerance: Gap = FP8

    @property
    def num_ranks(self):
        return 2 if "--tp-size" in self.flags else 1

    def start(self, folder):
        model = quantised.write(folder / "model", self.recipe, self.streams)
        launch = TwoNodes if self.num_ranks == 2 else Server
        flags = f"{GPU_FLAGS} --page-size 16 {self.flags}"
        return launch(model, folder, flags, device="cuda", env=self.env)

    def reference(self, server, kind=Reference, kv_scales=quantised.kv_scales):
        """It rounds where the kernels do: the inputs of FP8 layers, and FP8 K and V."""
        reference = kind(plain_twin(server.model))
        for name, module in reference.model.named_modules():
            if name.endswith("_proj") and (way := self.recipe.way_of(name)) and way.inputs:
                round_inputs(module, way.inputs["group_size"])
        if self.has_fp8_kv:
            round_kv(reference, E4M3, "triton" not in self.flags, kv_scales)
        return reference

    @property
    def has_fp8_kv(self):
        return self.recipe.has_kv_scales and "bfloat16" not in self.flags


SETUPS = [
    Quantised("block-fp8", 2, "--quantization fp8", recipe=BLOCKS),
    Quantised("compressed-fp8", 2, "--attention-backend fa3", CASCADE, recipe=FP8_MIX),
    Quantised("w4a16", 4, "--kv-cache-dtype bfloat16", recipe=W4_MIX, tolerance=BFLOAT16),
    Quantised("w4a16-kv-triton", 2, "--attention-backend triton", CASCADE, recipe=W4),
    Quantised("w4a16-kv-ngram", 2, "--speculative-algorithm NGRAM", speculation.ALWAYS, recipe=W4),
    Quantised("quantised-tp", 2, "--tp-size 2", UNEVEN, recipe=EVERY_KERNEL),
]


@serving(*SETUPS)
def test_matches_the_dequantised_model(served, request):
    server, reference = served
    setup, rng = request.node.callspec.params["served"], random.Random(0)
    assert (server.info["kv_cache_dtype"] == "fp8_e4m3") == setup.has_fp8_kv
    assert ("dequantising" in server.log) == (setup.recipe is W4_MIX)  # its k_proj is skipped
    ways = (scenarios.alone, scenarios.batch, scenarios.prefix_hit, scenarios.chunks)
    completions = [completion for scenario in ways for completion in scenario(server, rng)]
    assert_matches(reference, completions, setup.tolerance)
    faults = [setup.reference(server, SwappedStreams)]
    if setup.has_fp8_kv:
        faults.append(setup.reference(server, kv_scales=None))
    for fault in faults:
        assert gap(fault, completions).mean > 4 * setup.tolerance.mean
    printed = scale_seq("verify", server.model, "--url", server.url).stdout
    print(printed)
    assert "only gross faults" not in printed
    server.assert_idle()

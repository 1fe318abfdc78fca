"""FP8 KV and weights agree with a reference that is quantised the same way."""

import functools
import random

import pytest
import torch

from support import scenarios
from support.fleet import Setup, serving
from support.fp8 import FP8, round_kv, round_weights
from support.parity import assert_matches, gap
from support.reference import SwappedStreams

pytestmark = pytest.mark.gpu


def kv(dtype, queries_too):
    return functools.partial(round_kv, dtype=dtype, queries_too=queries_too)


def setup(name, flags, **options):
    return Setup(name, 2, f"--page-size 16 {flags}", **options)


E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
CASCADE = {"SGLANG_SCALE_SEQ_CASCADE": "on"}
QUANTISERS = {
    setup("fa3-e4m3", "--attention-backend fa3 --kv-cache-dtype fp8_e4m3", env=CASCADE): kv(
        E4M3, True
    ),
    setup("triton-e4m3", "--attention-backend triton --kv-cache-dtype fp8_e4m3"): kv(E4M3, False),
    # sglang moves this one to Triton.
    setup("e5m2", "--kv-cache-dtype fp8_e5m2"): kv(E5M2, False),
    setup("fp8-weights", "--quantization fp8"): round_weights,
}


@serving(*QUANTISERS)
def test_matches_the_quantised_reference_and_not_a_swap(served, request):
    server, reference = served
    quantise = QUANTISERS[request.node.callspec.params["served"]]
    rng = random.Random(0)
    ways = (scenarios.alone, scenarios.batch, scenarios.prefix_hit, scenarios.chunks)
    completions = [completion for scenario in ways for completion in scenario(server, rng)]
    assert_matches(quantise(reference), completions, FP8)
    swapped = gap(quantise(SwappedStreams(server.model)), completions)
    assert swapped.mean > 4 * FP8.mean
    assert swapped.largest > 4 * FP8.largest
    server.assert_idle()

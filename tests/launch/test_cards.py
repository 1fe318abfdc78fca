"""A card, KV dtype and backend that cannot work together are refused, with a setting that works.

The cards are faked: only Hopper has been run.
"""

import re
from unittest import mock

import pytest

from support.checkpoints import write_checkpoint
from support.launching import H100_MB, resolve

TURING, AMPERE, ADA, HOPPER, BLACKWELL, RTX_50 = (7, 5), (8, 0), (8, 9), (9, 0), (10, 0), (12, 0)
E4M3, FA3 = "--kv-cache-dtype fp8_e4m3", "--attention-backend fa3"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), 4)


def backend(model, capability, flags="", machine="x86_64"):
    with mock.patch("platform.machine", return_value=machine):
        return resolve(model, flags, gpu_mb=H100_MB, capability=capability).attention_backend


@pytest.mark.parametrize(
    ("capability", "flags", "machine", "chosen"),
    [
        (AMPERE, "", "x86_64", "triton"),
        (AMPERE, FA3, "x86_64", "fa3"),
        (ADA, E4M3, "x86_64", "triton"),
        (HOPPER, E4M3, "x86_64", "fa3"),
        (HOPPER, "", "aarch64", "triton"),
        (BLACKWELL, "", "x86_64", "triton"),
        (ADA, f"{FA3} {E4M3}", "x86_64", "triton"),
        (BLACKWELL, FA3, "x86_64", "triton"),
        (RTX_50, FA3, "x86_64", "triton"),
        (HOPPER, FA3, "aarch64", "triton"),
    ],
)
def test_served(model, capability, flags, machine, chosen):
    assert backend(model, capability, flags, machine) == chosen


def test_an_fp8_pool_that_does_not_run_is_refused_with_one_that_does(model):
    with pytest.raises(SystemExit) as caught:
        backend(model, AMPERE, E4M3)
    way_out = re.search(r"; use (--.*)\.$", str(caught.value))[1]
    assert backend(model, AMPERE, way_out) == "triton"


def test_a_card_without_bfloat16_is_refused(model):
    with pytest.raises(SystemExit, match=r"capability 7.5 has no bfloat16; .* --device cpu"):
        backend(model, TURING)

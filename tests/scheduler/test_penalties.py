"""Greedy output under each penalty is the reference's, however the scheduler moves a request."""

import pytest

from support import penalties, scenarios
from support.checkpoints import write_checkpoint
from support.parity import FLOAT32
from support.reference import Reference
from support.server import Server

SETUPS = {"default": "", "mixed": "--enable-mixed-chunk", "serial": "--disable-overlap-schedule"}
MARKS = {"default": pytest.mark.short, "mixed": (), "serial": pytest.mark.slow}


@pytest.fixture(scope="module", params=[pytest.param(name, marks=MARKS[name]) for name in SETUPS])
def served(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    model = write_checkpoint(folder / "model", 2)
    flags = f"--chunked-prefill-size 32 {scenarios.SMALL_POOL} 384 {SETUPS[request.param]}"
    with Server(model, folder, flags) as server:
        yield server, Reference(model)


@pytest.mark.parametrize("check", penalties.ALL)
def test_the_tokens_are_the_references(served, check):
    check(*served, FLOAT32)

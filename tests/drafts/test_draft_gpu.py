"""Saved states under CUDA graphs, and `scale-seq draft` in bfloat16."""

import pytest

from support import drafting, scenarios, speculation, states
from support.checkpoints import write_checkpoint
from support.fleet import GPU_FLAGS
from support.parity import BFLOAT16
from support.reference import Reference, SwappedStreams
from support.server import Server

pytestmark = pytest.mark.gpu


def test_the_states_are_the_references(tmp_path):
    model, folder = write_checkpoint(tmp_path / "model", 4, qk_norm_gain=0.7), tmp_path / "states"
    flags = f"{GPU_FLAGS} {scenarios.SMALL_POOL} 320 --page-size 16 --chunked-prefill-size 32"
    with Server(model, tmp_path, flags, device="cuda", env=states.environment(folder)) as server:
        assert states.largest_error(server, Reference(model), folder) < 0.05
        assert states.largest_error(server, SwappedStreams(model), folder) > 0.1
        assert all(server.graph_replays())


def test_a_draft_is_trained_and_served(tmp_path):
    model, out = drafting.write_model(tmp_path / "model"), tmp_path / "out"
    small = ("--", "--mem-fraction-static", 0.95, "--max-total-tokens", 32_768)
    printed, _ = drafting.train_on(10**5, model, out, "--minutes", 2.2, "--disk", 2, *small)
    flags = f"{GPU_FLAGS} {drafting.flags(out)}"
    with Server(model, tmp_path, flags, device="cuda", env=speculation.ALWAYS) as server:
        assert drafting.tokens_a_step(server, out, BFLOAT16) == pytest.approx(printed, rel=0.1)
    assert printed > 1.5

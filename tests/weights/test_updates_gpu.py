"""Captured graphs see an update, also of the tables in host memory."""

import pytest

from support.colocated import Colocated, buckets
from support.fleet import Setup, serving
from support.parity import BFLOAT16
from support.server import ADMIN
from support.trainer import PROMPT, Trainer, assert_accepted

pytestmark = pytest.mark.gpu

UPDATED = Setup("updates", 4, env=ADMIN)
QUANTIZED = Setup("updates-fp8", 2, "--quantization fp8", env=ADMIN)


@serving(UPDATED)
@pytest.mark.parametrize("route", ["from_disk", "from_tensors", "from_bucket"])
def test_graphs_see_an_update(served, tmp_path, route):
    server, _ = served
    assert "embedding tables are in pinned host memory" in server.log
    trainer = Trainer(server, tmp_path, BFLOAT16)
    trainer.check_update(route)

    before = server.graph_replays()
    server.flush()
    trainer.assert_serves(trainer.tensors(2))
    assert all(now > then for now, then in zip(server.graph_replays(), before, strict=True))
    trainer.check_misshapen_table(route)


@serving(QUANTIZED)
@pytest.mark.parametrize("route", ["from_disk", "from_tensors", "from_bucket"])
def test_an_fp8_server_ends_as_one_that_started_from_the_new_weights(served, tmp_path, route):
    """It starts from those of seed 0. Each bucket has only some of what the server fuses."""
    server, _ = served
    trainer = Colocated(server, tmp_path, BFLOAT16)

    def state():
        server.flush()
        return trainer.check("checksum").json()["per_engine_checksum"], server.generate(
            PROMPT, 6
        ).logprobs

    started = state()
    for seed in (1, 0):
        tensors = trainer.tensors(seed)
        for part in [tensors] if route == "from_disk" else buckets(tensors):
            assert_accepted(getattr(trainer, route)(part))
        assert [a == b for a, b in zip(state(), started, strict=True)] == [seed == 0] * 2

"""Captured graphs see an update, also of the tables in host memory."""

import pytest

from support.fleet import Setup, serving
from support.parity import BFLOAT16
from support.server import ADMIN
from support.trainer import PROMPT, Trainer, assert_rejected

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
def test_quantized_model_rejects_updates(served, tmp_path):
    server, _ = served
    trainer = Trainer(server, tmp_path, BFLOAT16)
    before = server.generate(PROMPT, 6)
    for send in (trainer.from_disk, trainer.from_tensors):
        assert_rejected(send(trainer.tensors(1)), "--quantization")
    server.flush()
    assert server.generate(PROMPT, 6).logprobs == pytest.approx(before.logprobs, abs=BFLOAT16.mean)

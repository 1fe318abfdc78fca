"""An update from disk takes one version of a checkpoint, though a trainer saves another."""

import pytest

from support import saving
from support.checkpoints import write_checkpoint
from support.parity import FLOAT32
from support.server import ADMIN, Server
from support.trainer import Trainer, assert_accepted, assert_rejected


@pytest.fixture(scope="module")
def trainer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saving")
    env = ADMIN | saving.environment(folder)
    with Server(write_checkpoint(folder / "model", 2), folder, env=env) as server:
        yield Trainer(server, folder, FLOAT32)


def test_a_link_that_moves_during_an_update(trainer, tmp_path):
    first, second = trainer.tensors(1), trainer.tensors(2)
    (link := tmp_path / "latest").symlink_to(trainer.save(first))
    (tmp_path / "next").symlink_to(trainer.save(second))
    saving.plan(trainer.folder, [(tmp_path / "next", link)], "open", "config.json")
    assert_accepted(trainer.from_path(link))
    assert saving.has_saved(trainer.folder)
    trainer.assert_serves(first, instead_of=second)
    assert trainer.server.get("/model_info").json()["model_path"] == str(link)


def test_files_that_are_replaced_during_an_update(trainer):
    old, new = trainer.start_from(1), trainer.tensors(3)
    folder, newer = trainer.save(trainer.tensors(2)), trainer.save(new)
    moves = [(file, folder / file.name) for file in newer.glob("*.safetensors")]
    saving.plan(trainer.folder, moves, "open", "config.json")
    assert_rejected(trainer.from_path(folder), "changed while they were read")
    trainer.assert_serves(old)
    assert_accepted(trainer.from_path(folder))
    trainer.assert_serves(new)

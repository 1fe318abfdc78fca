"""A load gives every rank one version of an adapter, though a trainer saves another meanwhile."""

import pytest

from support import adapters, parallel, saving
from support.adapters import Adapter, load, unload
from support.parity import FLOAT32, assert_matches
from support.reference import Reference
from support.server import ADMIN, Server

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
OLD, NEW = Adapter(4), Adapter(4, seed=1)


def write_both(model, folder):
    """Their shapes are equal and their scales differ, so a mixture would load."""
    tensors = {
        name: 2 * each if "lora_B" in name else each for name, each in NEW.tensors(model).items()
    }
    new = adapters.write_files(folder / "new", NEW.settings | {"lora_alpha": 4}, tensors)
    return OLD.write(model, folder / "old"), new


def link_to_move(folder, old, new):
    (folder / "latest").symlink_to(old)
    (folder / "next").symlink_to(new)
    return folder / "latest", [(folder / "next", folder / "latest")]


@pytest.fixture(scope="module", params=["--tp-size 2", "--dp-size 2"])
def ranks(request, model, tmp_path_factory):
    """It starts with a link that moves once the launch has checked it."""
    folder = tmp_path_factory.mktemp("saving")
    link, moves = link_to_move(folder, *write_both(model, folder))
    saving.plan(folder, moves, "open", WEIGHTS)
    env = ADMIN | saving.environment(folder) | parallel.cpu_ranks(1 + ("tp" in request.param), 2)
    with Server(model, folder, f"{request.param} --lora-paths first={link}", env=env) as server:
        server.plans, server.replicas = folder, range(1 + ("dp" in request.param))
        yield server


def assert_all_serve(server, name, adapter):
    assert saving.has_saved(server.plans)
    for replica in server.replicas:
        fields = {"routed_dp_rank": replica} if len(server.replicas) > 1 else {}
        completion = server.generate(list(range(40, 60)), 4, lora_path=name, **fields)
        assert_matches(adapter.merge(Reference(server.model)), [completion], FLOAT32)
    assert unload(server, name).ok


def test_a_link_that_moves_during_the_start(ranks):
    assert_all_serve(ranks, "first", OLD)


def test_a_link_that_moves_between_the_files(ranks, tmp_path):
    link, moves = link_to_move(tmp_path, *write_both(ranks.model, tmp_path))
    saving.plan(ranks.plans, moves, "open", WEIGHTS, by_second_rank=True)
    assert load(ranks, "linked", link).ok
    assert_all_serve(ranks, "linked", OLD)


@pytest.mark.parametrize("moment", [("open", WEIGHTS), ("os.scandir", "old")])
def test_files_that_are_replaced_during_or_between_the_ranks_reads(ranks, tmp_path, moment):
    old, new = write_both(ranks.model, tmp_path)
    moves = [(new / name, old / name) for name in (WEIGHTS, CONFIG)]
    saving.plan(ranks.plans, moves, *moment, by_second_rank=True)
    reply = load(ranks, "replaced", old).json()
    assert (reply["success"], reply["error_message"]) == (True, "")
    assert_all_serve(ranks, "replaced", NEW)

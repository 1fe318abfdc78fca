"""LoRA's flags stop the start, with the way out, before any worker starts."""

import pytest

from support.adapters import Adapter, load
from support.launching import resolve
from support.parity import FLOAT32, assert_matches
from support.reference import Reference
from support.replies import assert_refused
from support.server import ADMIN, Server

ROOM = "--enable-lora --max-lora-rank 8 --lora-target-modules"
REFUSED = {
    "--enable-lora": "add --lora-paths",
    f"{ROOM} lm_head": "none of the seven",
    f"{ROOM} all --pp-size 2": "--pp-size",
    f"{ROOM} all --tokenizer-worker-num 2": "--tokenizer-worker-num",
    "--lora-paths a={0} a={0}": "names a twice",
    "--lora-paths a={0} --max-lora-rank 2": "--max-lora-rank 4",
    "--lora-paths a={0} --lora-target-modules q_proj": "--lora-target-modules all",
    "--lora-paths a={0}/nowhere": "has no adapter_config.json",
}


@pytest.mark.parametrize("flags", REFUSED)
def test_refused(model, tmp_path, flags):
    with pytest.raises(SystemExit, match=REFUSED[flags]):
        resolve(model, flags.format(Adapter(4).write(model, tmp_path)))


def test_a_server_that_starts_with_room_and_no_adapter(model, tmp_path):
    flags = f"{ROOM} q_proj down_proj --max-loras-per-batch 1 --max-loaded-loras 2"
    named = {str(rank): Adapter(rank, ("k_proj", "down_proj")) for rank in (2, 5, 8)}
    with Server(model, tmp_path, flags, env=ADMIN) as server:
        assert_matches(Reference(model), [server.generate([1, 2, 3], 3)], FLOAT32)
        assert_refused(load(server, "all", Adapter(2).write(model, tmp_path / "all")), "o_proj")
        for name, adapter in named.items():
            response = load(server, name, adapter.write(model, tmp_path / name))
        assert set(response.json()["loaded_adapters"]) == {"5", "8"}
        for name in named:  # an evicted adapter comes back as it was loaded
            Adapter(4, ("q_proj",)).write(model, tmp_path / name)
        for name, adapter in named.items():
            completion = server.generate([1, 2, 3], 3, lora_path=name)
            assert_matches(adapter.merge(Reference(model)), [completion], FLOAT32)

"""The `file` backend behind sglang's real copies, with a slot as wide as the 8B shape's at n=8."""

from dataclasses import dataclass

import pytest
import torch

from support import soak, stored_pages
from support.checkpoints import write_checkpoint
from support.fleet import GPU_FLAGS, Setup, serving
from support.fp8 import FP8, round_kv
from support.parity import BFLOAT16
from support.server import Server
from support.stored_pages import PAGES, STORED, Store, prompt_named

pytestmark = pytest.mark.gpu


@dataclass(eq=False)
class Storing(Setup):
    shelf: str = "stored-pages"  # the folder, which servers may share

    def start(self, folder):
        model = write_checkpoint(folder / "model", self.streams, **self.config)
        env = stored_pages.environment(folder.parent / self.shelf, "cuda") | self.env
        flags = f"{GPU_FLAGS} {stored_pages.FLAGS} --max-total-tokens 512 {self.flags}"
        return Server(model, folder, flags, device="cuda", env=env)


WIDE = {"num_attention_heads": 8, "num_key_value_heads": 8}
FIRST = Storing("stored-first", 8, config=WIDE)
SECOND = Storing("stored-second", 8, "--attention-backend triton", config=WIDE)
IN_FP8 = Storing("stored-fp8", 8, "--kv-cache-dtype fp8_e4m3", config=WIDE)
SHARED = prompt_named("shared")


@pytest.fixture
def store(served):
    server, reference = served
    return Store(server, server.model.parents[1] / Storing.shelf, BFLOAT16, reference)


@serving(FIRST)
def test_updates(store, tmp_path):
    stored_pages.check_updates(store, tmp_path)


@serving(FIRST)
def test_a_prefix_is_stored(store):
    """The next two tests need its pages, and run once this server has stopped."""
    assert len(store.store(SHARED)) == PAGES


@serving(SECOND)
def test_the_prefix_outlives_its_server(store):
    assert store.fetched(SHARED) == STORED
    stored_pages.check_damage(store, "cut off")


@serving(IN_FP8)
def test_another_dtype_has_pages_of_its_own(store):
    assert store.files
    rounded = round_kv(store.reference, torch.float8_e4m3fn, queries_too=True)
    in_fp8 = Store(store.server, store.folder, FP8, rounded)
    assert in_fp8.first_and_second(SHARED, new_tokens=60) == [0, STORED]
    assert "is damaged" not in store.server.log


@serving(Storing("stored-soak", 4, soak.FLAGS["cuda"], env=soak.ENV, shelf="soaked"))
def test_short_soak(served):
    soak.short_soak(served[0], num_requests=400, seed=1)

"""The `file` backend behind sglang's real copies, with a slot as wide as the 8B shape's at n=8."""

from dataclasses import dataclass

import pytest
import torch

from support import soak, stored_pages
from support.checkpoints import write_checkpoint
from support.fleet import GPU_FLAGS, Setup, serving
from support.fp8 import FP8, round_kv
from support.parity import BFLOAT16
from support.reference import Reference
from support.server import Server
from support.stored_pages import PAGES, STORED, Store, prompt_named

pytestmark = pytest.mark.gpu


@dataclass(eq=False)
class Storing(Setup):
    shelf: str = "stored-pages"  # the folder, which servers may share

    def start(self, folder):
        model = write_checkpoint(folder / "model", self.streams, **self.config)
        env = stored_pages.environment(folder.parent / self.shelf, "cuda")
        flags = f"{GPU_FLAGS} {stored_pages.FLAGS} --max-total-tokens 512 {self.flags}"
        return Server(model, folder, flags, device="cuda", env=env | self.env)


WIDE = {"num_attention_heads": 8, "num_key_value_heads": 8}
FIRST = Storing("stored-first", 8, config=WIDE)
SECOND = Storing("stored-second", 8, "--attention-backend triton", config=WIDE)
IN_FP8 = Storing("stored-fp8", 8, "--kv-cache-dtype fp8_e4m3", config=WIDE)


@pytest.fixture(scope="module", autouse=True)
def release():
    stored_pages.skip_where_refused()


@pytest.fixture
def store(served):
    server, reference = served
    return Store(server, server.model.parents[1] / "stored-pages", BFLOAT16, reference)


@serving(FIRST)
def test_keys_keep_pages_apart(store):
    stored_pages.check_keys(store)


@serving(FIRST)
def test_a_cut_off_page_is_a_miss(store):
    stored_pages.check_damage(store, "cut off")


@serving(FIRST)
def test_updates(store, tmp_path):
    stored_pages.check_updates(store, tmp_path)
    stored_pages.check_update_without_a_flush(store, tmp_path)


@serving(FIRST)
def test_a_prefix_outlives_its_server_but_not_its_dtype(store, fleet):
    """This is the first server's last test."""
    prompt = prompt_named("restart")
    assert len(store.store(prompt)) == PAGES
    store.server.stop()
    later = [setup.start(fleet.make_folder(setup.name)) for setup in (SECOND, IN_FP8)]
    try:
        second, in_fp8 = (server.wait() for server in later)
        assert Store(second, store.folder, BFLOAT16).fetched(prompt) == STORED
        rounded = round_kv(Reference(in_fp8.model), torch.float8_e4m3fn, queries_too=True)
        assert Store(in_fp8, store.folder, FP8, rounded).first_and_second(prompt) == [0, STORED]
        assert "damaged" not in in_fp8.log
    finally:
        for server in later:
            server.stop()


@serving(Storing("stored-soak", 4, soak.FLAGS["cuda"], env=soak.ENV, shelf="soaked"))
def test_short_soak(served):
    soak.short_soak(served[0], num_requests=400, seed=1)

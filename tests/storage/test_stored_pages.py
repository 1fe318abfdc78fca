"""The hierarchical cache's `file` backend. sglang's copies need CUDA, so these have a stand-in."""

import contextlib
import re
import shutil
import zlib
from pathlib import Path

import pytest

from support import adapters, cpu_host_cache, parallel, soak, stock, stored_pages
from support.adapters import Adapter
from support.checkpoints import write_checkpoint
from support.commands import scale_seq, write_qwen3
from support.launching import H100_MB, resolve
from support.parity import FLOAT32
from support.reference import Reference
from support.release import release
from support.released import Released
from support.server import Server
from support.soak.shelf import ROOM
from support.stored_pages import PAGE, PAGES, STORED, Store, prompt_named

STREAMS = 2


def first_is_quick(names):
    first, *others = names
    return [first, *(pytest.param(name, marks=pytest.mark.slow) for name in others)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("stored")


@pytest.fixture(scope="module")
def model(folder):
    return write_checkpoint(folder / "model", STREAMS)


@contextlib.contextmanager
def serve(model, folder, flags="", env=None):
    flags = f"{stored_pages.FLAGS} --max-total-tokens 384 --chunked-prefill-size 64 {flags}"
    env = stored_pages.environment(folder / "new/pages", "cpu") | (env or {})
    with Server(model, folder, flags, env=env) as server:
        yield Store(server, folder / "new/pages", FLOAT32)
        server.assert_idle()


@pytest.fixture(scope="module")
def store(model, folder):
    with serve(model, folder) as store:
        yield store


def test_a_prefix_outlives_a_restart(model, folder, tmp_path):
    """The second server has the same weights in other files."""
    prompt = prompt_named("restart")
    with serve(model, folder) as first:
        assert len(first.store(prompt)) == PAGES
    with serve(write_checkpoint(tmp_path / "moved", STREAMS, shards=2), folder) as second:
        assert second.fetched(prompt) == STORED
        assert second.fetched(prompt[: 3 * PAGE + 2] + prompt_named("branch")) == 3 * PAGE


@pytest.mark.slow
def test_pages_of_the_last_release_still_hit(tmp_path):
    """Of a checkpoint as it was published, and of one that the release expanded."""
    earlier, prompt = Released("0.2.0", tmp_path / "0.2.0"), prompt_named("released")
    old = tmp_path / "old"
    shutil.copytree(stock.patched_package(), old / "sglang")
    scale_seq("revert", old / "sglang")
    earlier.run("apply", old / "sglang", "--sglang", release())
    prelude = Path(cpu_host_cache.__file__).read_text()
    for ours, its in (
        ("rules import features", "launch.flags import refused"),
        ('vars(features.HOST_CACHE)["needs_gpu"] = False', "refused.GPU_ONLY.clear()"),
    ):
        prelude = prelude.replace(ours, its)
    (tmp_path / "prelude.py").write_text(prelude)
    on_old = {"PYTHONPATH": str(old), "SGLANG_TEST_PRELUDE": str(tmp_path / "prelude.py")}
    earlier.run("expand", write_qwen3(tmp_path / "qwen3"), tmp_path / "expanded", "--streams", 2)
    for model in (write_checkpoint(tmp_path / "published", STREAMS), tmp_path / "expanded"):
        with serve(model, tmp_path, env=on_old) as store:
            too_many = {"text": "a", "sampling_params": {"n": 10**6}}
            assert "65536" in store.server.post("/generate", too_many).text  # its limit, not ours
            assert len(store.store(prompt)) == PAGES
        with serve(model, tmp_path) as store:
            assert store.fetched(prompt) == STORED


def test_an_adapter_is_known_by_its_weights(model, tmp_path):
    """After the restart, another adapter has its name and its path."""
    prompt, path = prompt_named("adapters"), tmp_path / "adapter"
    old, new = Adapter(4), Adapter(4, seed=1)

    def of(adapter, store):
        return Store(store.server, store.folder, FLOAT32, adapter.merge(Reference(model)))

    with serve(model, tmp_path, f"--lora-paths a={old.write(model, path)}") as store:
        assert of(old, store).first_and_second(prompt, lora_path="a") == [0, STORED]
        assert store.fetched(prompt) == 0
    with serve(model, tmp_path, f"--lora-paths a={new.write(model, path)}") as store:
        assert of(new, store).first_and_second(prompt, lora_path="a") == [0, STORED]
        assert adapters.load(store.server, "b", old.write(model, tmp_path / "moved")).ok
        assert of(old, store).fetched(prompt, lora_path="b") == STORED


def test_the_format(store):
    """Whoever changes what this pins must raise the format's version."""
    (file,) = store.store(list(range(PAGE + 1)))
    tokens = "5d85718ec594b982c252d0279e5966ffca33a5eaf2a455038d3ab331fde70cea"
    assert re.fullmatch(rf"{tokens}_[0-9a-f]{{64}}_scale-seq-v1_0_1\.bin", file.name)
    page, crc = file.read_bytes()[:-4], file.read_bytes()[-4:]
    assert len(page) == PAGE * STREAMS * 2 * 2 * 2 * 128 * 4  # layers, K and V, heads, head, bytes
    assert int.from_bytes(crc, "little") == zlib.crc32(file.stem.encode() + page)
    assert "stored pages are in format scale-seq-v1" in store.server.log


def test_keys_keep_pages_apart(store):
    stored_pages.check_keys(store)


@pytest.mark.parametrize("damage", first_is_quick(stored_pages.DAMAGES))
def test_a_damaged_page_is_a_miss(store, damage):
    stored_pages.check_damage(store, damage)


def test_updates(store, tmp_path):
    stored_pages.check_updates(store, tmp_path)


def test_an_update_without_a_flush_stores_nothing(store, tmp_path):
    stored_pages.check_update_without_a_flush(store, tmp_path)


def test_clearing_deletes_only_pages(store):
    prompt, foreign = prompt_named("clear"), store.folder / "notes.txt"
    foreign.write_text("mine")
    store.store(prompt)
    assert store.server.post("/hicache/storage-backend/clear").ok
    assert not store.files and foreign.exists()
    assert store.first_and_second(prompt) == [0, STORED]


@pytest.mark.slow
def test_a_server_outlives_its_folder(store):
    prompt = prompt_named("no folder")
    store.store(prompt)
    shutil.rmtree(store.folder)
    assert store.first_and_second(prompt) == [0, 0]
    store.folder.mkdir()
    assert store.first_and_second(prompt) == [0, STORED]


OTHERS = {
    "weights": {"streams": STREAMS, "seed": 1},
    "n-with-the-same-slots": {"streams": 2 * STREAMS, "num_key_value_heads": 1},
    "rope": {"streams": STREAMS, "rope_parameters": {"rope_type": "default", "rope_theta": 99.0}},
}


@pytest.mark.parametrize("other", first_is_quick(OTHERS))
def test_another_model_at_the_same_path_reads_none(store, model, folder, other):
    prompt = prompt_named(other)
    store.store(prompt)
    try:
        with serve(write_checkpoint(model, **OTHERS[other]), folder) as later:
            assert later.first_and_second(prompt) == [0, STORED]
    finally:
        write_checkpoint(model, STREAMS)


@pytest.mark.slow
def test_two_ranks(model, folder, tmp_path):
    with serve(model, tmp_path, "--tp-size 2", parallel.cpu_ranks(2)) as store:
        stored_pages.check_updates(store, tmp_path)
        stored_pages.check_damage(store, "cut off")


@pytest.mark.slow
def test_the_limit_on_size_covers_older_weights(model, tmp_path):
    with serve(write_checkpoint(tmp_path / "older", STREAMS, seed=1), tmp_path) as older:
        files = older.store(prompt_named("limit"))
    limit = sum(file.stat().st_size for file in files) * 3 // 2
    with serve(model, tmp_path, env={"SGLANG_HICACHE_FILE_BACKEND_MAX_SIZE": str(limit)}) as store:
        assert store.first_and_second(prompt_named("limit")) == [0, STORED]
        assert sum(file.stat().st_size for file in store.files) <= limit


@pytest.mark.slow
def test_a_folder_that_cannot_be_made_stops_the_start(model, tmp_path):
    (tmp_path / "new").touch()
    with pytest.raises(RuntimeError, match="name another in SGLANG_HI"), serve(model, tmp_path):
        pass


@pytest.mark.slow
def test_short_soak(model, tmp_path):
    with serve(model, tmp_path, f"{soak.FLAGS['cpu']} {ROOM}", soak.ENV) as store:
        soak.short_soak(store.server, num_requests=300, seed=1)


@pytest.mark.short
def test_refusals(model):
    def launch(flags):
        return resolve(model, f"--hicache-storage-backend file {flags}", gpu_mb=H100_MB)

    assert launch("--enable-hierarchical-cache").hicache_storage_backend == "file"
    with pytest.raises(SystemExit, match="add --enable-hierarchical-cache"):
        launch("")
    with pytest.raises(SystemExit, match="not supported with --pp-size"):
        launch("--enable-hierarchical-cache --pp-size 2")

"""The states that a server saves are the reference's."""

import pytest

from support import parallel, scenarios, speculation, states
from support.checkpoints import write_checkpoint
from support.launching import resolve
from support.reference import Reference, SwappedStreams
from support.server import Server, generate_body
from support.windows import window

FLAGS = f"--chunked-prefill-size 32 {scenarios.SMALL_POOL} 256 --schedule-conservativeness 0.01"


@pytest.fixture(scope="module")
def saving(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saving")
    model = write_checkpoint(folder / "model", 3)
    with Server(model, folder, FLAGS, env=states.environment(folder / "states")) as server:
        yield server, folder / "states"


@pytest.mark.short
def test_the_states_are_the_references(saving):
    server, folder = saving
    assert states.largest_error(server, Reference(server.model), folder) < 1e-4
    assert "Retract requests" in server.log
    assert states.largest_error(server, SwappedStreams(server.model), folder) > 0.1


@pytest.mark.slow
def test_with_ranks_chains_and_a_window(tmp_path):
    model = write_checkpoint(tmp_path / "model", 2, **window(22, max_window_layers=1))
    env = states.environment(tmp_path / "states") | parallel.cpu_ranks(2) | speculation.ALWAYS
    flags = f"{FLAGS} --tp-size 2 --speculative-algorithm NGRAM"
    with Server(model, tmp_path, flags, env=env) as server:
        assert states.largest_error(server, Reference(model), tmp_path / "states") < 1e-4


def test_only_who_asks_gets_a_file_and_only_in_the_folder(saving):
    server, folder = saving
    body = generate_body([1, 2, 3], 2, rid="quiet")
    assert server.post("/generate", body).ok
    body["sampling_params"]["custom_params"] = states.SAVE
    for rid in ("../outside", "a/b", ".hidden", "x" * 129):
        reply = server.post("/generate", body | {"rid": rid})
        assert reply.status_code == 400 and "rid names a file" in reply.text
    assert server.post("/generate", body | {"rid": "asked"}).ok
    assert len(states.read(folder, "asked")[0]) == 4
    assert not (folder / "quiet.safetensors").exists()


@pytest.mark.parametrize(
    ("folder", "layers", "flags", "words"),
    [
        ("missing", "1", "", "set it to a folder that the server can write to"),
        ("", "1,3", "", "there are no layers 1,3; set SGLANG_SCALE_SEQ_STATE_LAYERS"),
        ("", "1", "--pp-size 2", "SGLANG_SCALE_SEQ_STATES is not supported with --pp-size"),
    ],
)
def test_what_is_refused_at_the_start(tmp_path, monkeypatch, folder, layers, flags, words):
    monkeypatch.setenv("SGLANG_SCALE_SEQ_STATES", str(tmp_path / folder))
    monkeypatch.setenv("SGLANG_SCALE_SEQ_STATE_LAYERS", layers)
    with pytest.raises(SystemExit, match=words):
        resolve(write_checkpoint(tmp_path / "model", 2), flags)

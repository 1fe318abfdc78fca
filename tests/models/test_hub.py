"""Models by their Hub names, against a mock of the Hub on loopback."""

import hashlib
import json
import shutil
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

import pytest

from support.checkpoints import write_checkpoint
from support.commands import COMMAND, edit_config, environment, read_tensors, write_qwen3

COMMIT = "0" * 40


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        path = unquote(urlparse(self.path).path)
        name, *rest = path.removeprefix("/api/models").removeprefix("/org/").split("/")
        folder, code, error, body = self.server.folder / name, 200, None, b""
        if name == "gated" or not folder.is_dir():
            code, error = 401, "GatedRepo" if name == "gated" else "RepoNotFound"
        elif path.startswith("/api"):
            body = json.dumps(self.listing(folder, rest)).encode()
        elif (file := folder.joinpath(*rest[2:])).is_file():
            self.server.fetched.add("/".join(rest[2:]))
            body = file.read_bytes()
        else:
            code, error = 404, "EntryNotFound"
        self.send_response(code)
        headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(body).hexdigest()}
        for key, value in (headers | {"Content-Length": len(body), "X-Error-Code": error}).items():
            if value is not None:
                self.send_header(key, value)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def listing(self, folder, rest):
        sizes = {str(f.relative_to(folder)): f.stat().st_size for f in folder.rglob("*.*")}
        if rest[:1] == ["tree"]:
            return [{"type": "file", "path": k, "size": v, "oid": COMMIT} for k, v in sizes.items()]
        return {"id": "org/name", "sha": COMMIT, "siblings": [{"rfilename": k} for k in sizes]}

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.fetched = tmp_path / "hub", set()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def run(hub, tmp_path):
    variables = environment() | {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HOME": str(tmp_path / "home"),
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }

    def scale_seq(*arguments, code=0, offline=False):
        env = variables | {"HF_HUB_OFFLINE": str(int(offline))}
        done = subprocess.run(
            [*COMMAND, *map(str, arguments)], env=env, cwd=tmp_path, capture_output=True, text=True
        )
        assert code is None or done.returncode == code, done.stdout + done.stderr
        return done.stdout + done.stderr

    return scale_seq


def test_expand_takes_only_the_models_files_and_then_works_offline(hub, run, tmp_path):
    source = write_qwen3(hub.folder / "name", shards=2)
    write_qwen3(source / "checkpoint-500")
    shutil.copy(source / "checkpoint-500/model.safetensors", source / "consolidated.safetensors")
    run("expand", "org/name", "online", "--streams", 2)
    assert not [name for name in hub.fetched if "/" in name or "consolidated" in name]
    run("expand", "org/name", "offline", "--streams", 2, offline=True)
    assert read_tensors(tmp_path / "online").keys() == read_tensors(tmp_path / "offline").keys()


def test_a_refused_model_costs_no_weights(hub, run):
    edit_config(write_qwen3(hub.folder / "name"), model_type="llama")
    assert "llama" in run("expand", "org/name", "new", "--streams", 2, code=2)
    assert hub.fetched == {"config.json"}


@pytest.mark.parametrize(("name", "reason"), [("gated", "gated repo"), ("typo", "Not Found")])
def test_the_librarys_reason_is_given(run, name, reason):
    for command, code in ((("expand", "new", "--streams", 2), 2), (("doctor",), 1)):
        output = run(command[0], f"org/{name}", *command[1:], code=code)
        assert reason in output and "hf auth login" in output and "Traceback" not in output


def test_doctor_needs_only_the_config_and_takes_what_is_cached(hub, run, tmp_path):
    source = write_checkpoint(hub.folder / "name", 2)
    asked = ("doctor", "org/name", "--gpu-memory", 80, "--json")
    assert "--model-path org/name" in run(*asked, code=None)
    assert hub.fetched == {"config.json"}
    shutil.copy(
        source / "model.safetensors", tmp_path / f"cache/models--org--name/snapshots/{COMMIT}"
    )
    output = run(*asked, code=None)
    assert "--model-path org/name" in output and "tensors" in output


def test_doctor_gives_a_plain_qwen3_its_command(hub, run):
    write_qwen3(hub.folder / "name")
    assert "scale-seq expand org/name NEW" in run("doctor", "org/name", code=1)

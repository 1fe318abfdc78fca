"""The example, with a real model: expand, fine-tune, `make serve` and verify."""

import os
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
import requests

from scale_seq.serving.local import free_port
from support.checkpoints import table_name
from support.commands import ROOT, environment, read_tensors

pytestmark = pytest.mark.slow


def test_from_a_real_model_to_a_verified_server(tmp_path):
    # A user's shell has none of the variables that the other tests set for their servers.
    ours = ("SGLANG_", "HF_HUB_OFFLINE", "TRITON_INTERPRET")
    env = {name: value for name, value in environment().items() if not name.startswith(ours)}
    env |= {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{env['PATH']}",
        "PORT": str(free_port()),
        "SGLANG": metadata.version("sglang"),
    }
    # `timeout` sends SIGTERM, on which the script stops its server.
    command = ["timeout", "1800", ROOT / "examples/expand_train_serve.sh", "my run"]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    print(done.stdout)
    assert done.returncode == 0, done.stderr

    first, last = map(float, re.search(r"loss went from (\S+) to (\S+)\. ", done.stdout).groups())
    assert last < first / 4
    tensors = read_tensors(tmp_path / "my run/tuned")
    assert not tensors[table_name(0)].equal(tensors[table_name(1)])
    assert re.search(r"^MATCH: .* tokens reused", done.stdout, re.MULTILINE)
    assert "Mira Holt" in done.stdout
    with pytest.raises(requests.ConnectionError):
        requests.get(f"http://127.0.0.1:{env['PORT']}/health", timeout=10)

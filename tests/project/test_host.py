"""The check of a GPU host, with fake programs as the only ones on PATH."""

import subprocess
import sys

import pytest

from devtools.envs import host, venvs
from devtools.project import ROOT, SetupError


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a program that prints a text on PATH. The host begins with all that it needs."""

    def install(name, text=""):
        program = tmp_path / name
        program.parent.mkdir(parents=True, exist_ok=True)
        program.write_text(f"#!/bin/sh\necho '{text}'\n")
        program.chmod(0o755)

    monkeypatch.setenv("PATH", str(tmp_path))
    for name in ("CUDA_HOME", "CUDA_PATH", "CXX", "CUDA_VISIBLE_DEVICES", host._SKIP):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(host, "_DEFAULT_CUDA_HOME", tmp_path / "default")
    install("nvidia-smi", "GPU 0: H100 | Driver Version: 580.82.07   CUDA Version: 13.0 |")
    install("nvcc", "Cuda compilation tools, release 13.0, V13.0.88")
    install("g++")
    return install


def missing(release="0.5.17", device="gpu"):
    try:
        host.check_host(release, device)
    except SetupError as error:
        return str(error).splitlines()[1:-1]
    return []


def test_a_complete_host_passes(install):
    assert missing() == []


def test_all_that_is_missing_is_named_at_once(install, tmp_path, monkeypatch):
    monkeypatch.setattr(host.platform, "libc_ver", lambda: ("glibc", "2.4"))
    install("nvidia-smi", "Driver Version: 550.54.15   CUDA Version: 12.4")
    install("nvcc", "Cuda compilation tools, release 12.8, V12.8.93")
    (tmp_path / "g++").unlink()
    glibc, driver, nvcc, compiler = missing()
    assert "glibc 2.34" in glibc and "has 2.4" in glibc
    assert "CUDA 12.4" in driver and "580" in driver
    assert "CUDA 12.8" in nvcc and "CUDA_HOME" in nvcc
    assert "Install g++" in compiler
    assert missing(device="cpu") == [glibc]
    monkeypatch.setenv("SCALE_SEQ_SKIP_HOST_CHECK", "1")
    assert missing() == []


def test_an_old_driver_with_the_compatibility_package_passes(install):
    install("nvidia-smi", "Driver Version: 535.161.08   CUDA Version: 13.0")
    assert missing() == []


def test_nvcc_is_looked_for_where_sglang_looks(install, tmp_path, monkeypatch):
    (tmp_path / "nvcc").unlink()
    assert "default/bin/nvcc is missing" in missing()[0]
    assert missing("1.0.1") == []  # it installs its own
    install("default/bin/nvcc", "release 13.1")
    assert missing() == []
    install("old/bin/nvcc", "release 12.4")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "old"))
    assert "old/bin/nvcc is of CUDA 12.4" in missing("1.0.1")[0]


def test_serve_stops_before_it_installs_anything(install, tmp_path):
    (tmp_path / "g++").unlink()
    command = [sys.executable, ROOT / "scripts/dev.py", "serve", "--port", "0"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert "g++ is not on PATH" in done.stderr and "Installing" not in done.stderr


def test_a_gpu_set_up_leaves_python_3_13_behind(install, tmp_path, monkeypatch, capfd):
    (tmp_path / "uv").write_text('#!/bin/sh\necho "$@"; exit 2\n')
    (tmp_path / "uv").chmod(0o755)
    monkeypatch.setattr(venvs, "ensure_uv", lambda: tmp_path / "uv")
    monkeypatch.setattr(venvs, "VENVS", tmp_path)
    install("0.5.17-gpu/bin/python3.13")
    (tmp_path / "0.5.17-gpu/created.stamp").write_text(str(ROOT))
    with pytest.raises(SetupError, match="needs Python 3.11 or 3.12: "):
        venvs.server_venv("0.5.17", "gpu")
    assert "--python >=3.11,<3.13 " in capfd.readouterr().err

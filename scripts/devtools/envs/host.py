"""What a set-up needs of the host, checked before it downloads gigabytes."""

from __future__ import annotations

import os
import platform
import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from devtools.project import SetupError, version_key

_SKIP = "SCALE_SEQ_SKIP_HOST_CHECK"
_GLIBC = "2.34"  # sglang's wheels are manylinux_2_34.
_CUDA, _DRIVER = 13, 580  # What every release's torch and kernels are built for.
_FIRST_WITH_NVCC = "1.0.1"  # It installs an nvcc, and uses that where the system has none.
_DEFAULT_CUDA_HOME = Path("/usr/local/cuda")


def check_host(release: str, device: str) -> None:
    if os.environ.get(_SKIP) == "1":
        return
    missing = [*_glibc()]
    if device == "gpu":
        missing += [*_driver(), *_nvcc(release), *_compiler()]
    if missing:
        listed = "".join(f"  - {need}\n" for need in missing)
        raise SetupError(
            f"sglang {release} on the {device.upper()} needs what this host lacks:\n{listed}"
            f"To try all the same, set {_SKIP}=1."
        )


def _glibc() -> Iterator[str]:
    name, version = platform.libc_ver()
    if name != "glibc" or version_key(version) < version_key(_GLIBC):
        yield (
            f"Linux with glibc {_GLIBC} or later, and it has {version or 'none'}. Use "
            "Ubuntu 22.04, Debian 12, RHEL 9 or a later one, in a container if need be."
        )


def _driver() -> Iterator[str]:
    # Not the driver's own version: with cuda-compat, an older driver runs a newer CUDA.
    found = re.search(r"CUDA (?:UMD )?Version *: ((\d+)\.\d+)", _answer("nvidia-smi"))
    if found and int(found[2]) < _CUDA:
        yield (
            f"A driver for CUDA {_CUDA}, and this one ends at CUDA {found[1]}. Install NVIDIA's "
            f"driver {_DRIVER} or later."
        )


def _nvcc(release: str) -> Iterator[str]:
    """sglang compiles kernels as it starts, with the first nvcc that this same search finds."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    on_path = None if home else shutil.which("nvcc")
    nvcc = Path(on_path or Path(home or _DEFAULT_CUDA_HOME, "bin/nvcc"))
    if not home and not nvcc.exists() and version_key(release) >= version_key(_FIRST_WITH_NVCC):
        return
    found = re.search(r"release ((\d+)\.\d+)", _answer(nvcc, "--version"))
    if not found or int(found[2]) < _CUDA:
        fault = f"is of CUDA {found[1]}" if found else "is missing or does not run"
        yield (
            f"The nvcc of CUDA {_CUDA}, and {nvcc} {fault}. Install the CUDA {_CUDA} toolkit, and "
            "set CUDA_HOME to its folder."
        )


def _compiler() -> Iterator[str]:
    compiler = (os.environ.get("CXX", "").split() or ["g++"])[0]
    if not shutil.which(compiler):
        yield f"A C++ compiler, and {compiler} is not on PATH. Install g++, or set CXX."


def _answer(*command: str | Path) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=False).stdout
    except OSError:
        return ""

"""The conditions of a run: the card and the software."""

import platform
import subprocess
from contextlib import suppress
from importlib import metadata

_CARD_FIELDS = ("name", "memory.total", "power.limit", "driver_version")
_PACKAGES = ("torch", "triton", "sglang-kernel", "flashinfer-python", "transformers")


def describe_card() -> dict[str, str]:
    """The first GPU as nvidia-smi sees it, or nothing where there is none."""
    query = ["nvidia-smi", f"--query-gpu={','.join(_CARD_FIELDS)}", "--format=csv,noheader"]
    try:
        output = subprocess.run(
            query, capture_output=True, text=True, check=True, timeout=30
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return {}
    lines = output.splitlines()
    return dict(zip(_CARD_FIELDS, lines[0].split(", "), strict=False)) if lines else {}


def describe_versions() -> dict[str, str]:
    """The packages beside this process. Each server reports its own sglang release."""
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions

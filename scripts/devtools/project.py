"""Where things are in a clone, and which releases and devices it can be set up for."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PATCHES = ROOT / "patches"
REQUIREMENTS = ROOT / "requirements"
VENVS = ROOT / ".venvs"
MODELS = ROOT / ".models"
LOGS = ROOT / "build/logs"


class SetupError(Exception):
    """A fault for the user to mend. The message names the way out."""


def shown(path: Path) -> Path:
    """A path as a message gives it: from the clone's root, if it is in the clone."""
    return path.relative_to(ROOT) if path.is_relative_to(ROOT) else path


def _find_in_releases(pattern: str) -> list[str]:
    # This runs before anything is installed, and Python has no TOML reader before 3.11.
    return re.findall(pattern, (PATCHES / "releases.toml").read_text(), re.MULTILINE)


def version_key(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


def releases() -> list[str]:
    """Oldest first."""
    return sorted(_find_in_releases(r'^\[releases\."([^"]+)"\]'), key=version_key)


def choose_release(asked: str) -> str:
    """The release that SGLANG= names, or the default if it is empty."""
    release = asked or _find_in_releases(r'^default\s*=\s*"([^"]+)"')[0]
    if release not in releases():
        raise SetupError(
            f"SGLANG={release} has no series. Choose from {', '.join(releases())}, "
            f"or carry the stack there with `make adopt ONTO={release}`."
        )
    return release


def has_gpu() -> bool:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not shutil.which("nvidia-smi"):
        return False
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=False)
    return listing.returncode == 0 and listing.stdout.startswith("GPU")


def require_gpu() -> None:
    if not has_gpu():
        raise SetupError(
            "This needs an NVIDIA GPU, and `nvidia-smi -L` shows none that is visible. "
            "Run it on a GPU host; `make serve` and `make test` also work on a CPU."
        )

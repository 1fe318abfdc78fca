"""Runs ruff and mypy on our own code. Run it inside an environment with the patched sglang."""

from __future__ import annotations

import shutil
import subprocess
import sys
import sysconfig
import tempfile
from importlib import metadata
from pathlib import Path

from devtools.project import PATCHES, ROOT
from devtools.steps import say
from scale_seq.stack.series import Stack

_SOURCE = ("scripts", "benchmarks", "examples")
_CONFIG = str(ROOT / "pyproject.toml")
# Without upstream's files beside the added ones, ruff would sort its modules as third-party.
_AS_SGLANG = ("--no-cache", "--config", "lint.isort.known-first-party = ['sglang']")


def copy_added_files(release: str, destination: Path) -> int:
    """Copy the files that the patches add, away from upstream's own. Returns how many."""
    added = [path for path in Stack(PATCHES).series(release).added_paths if path.endswith(".py")]
    for path in added:
        copy = destination / "sglang" / path
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(Path(sysconfig.get_path("platlib"), "sglang", path), copy)
    return len(added)


def _passes(title: str, folder: Path, *command: str) -> bool:
    say(title)
    return subprocess.run([sys.executable, "-m", *command], cwd=folder, check=False).returncode == 0


def main() -> int:
    release = metadata.version("sglang")
    ruff = ("ruff", "check", "--config", _CONFIG)
    mypy = ("mypy", "--config-file", _CONFIG, "--cache-dir", str(Path(sys.prefix, "mypy-cache")))
    passed = [
        _passes("ruff", ROOT, *ruff, *_SOURCE, "tests"),
        _passes("mypy", ROOT, *mypy, *_SOURCE),
    ]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if count := copy_added_files(release, folder):
            added = f"on the {count} files that the patches add to sglang {release}"
            passed += [
                _passes(f"ruff {added}", folder, *ruff, *_AS_SGLANG, "sglang"),
                _passes(f"mypy {added}", folder, *mypy, "--explicit-package-bases", "sglang"),
            ]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())

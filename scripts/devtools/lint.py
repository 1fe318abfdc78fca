"""Runs ruff and mypy on our own code. Run it inside an environment with the patched sglang."""

from __future__ import annotations

import subprocess
import sys
from pathlib import Path

from devtools.project import ROOT
from devtools.steps import say

_SOURCE = ("patches/overlay", "scripts", "benchmarks", "examples")


def _passes(tool: str, *arguments: str) -> bool:
    say(tool)
    command = [sys.executable, "-m", tool, *arguments]
    return subprocess.run(command, cwd=ROOT, check=False).returncode == 0


def main() -> int:
    passed = [
        _passes("ruff", "check", *_SOURCE, "tests"),
        _passes("mypy", "--cache-dir", str(Path(sys.prefix, "mypy-cache")), *_SOURCE),
    ]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())

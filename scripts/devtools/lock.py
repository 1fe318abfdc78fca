"""Resolves requirements/**/*.in into exact pins. Pins that still fit are kept."""

from __future__ import annotations

import tempfile
from pathlib import Path

from devtools.project import REQUIREMENTS, ROOT, SetupError
from devtools.steps import run, say
from devtools.venvs import ensure_uv

_OPTIONS = (
    *("--quiet", "--no-annotate", "--custom-compile-command", "make lock"),
    *("--python-version", "3.11", "--python-platform", "x86_64-manylinux_2_34"),
    *("pyproject.toml", "--extra", "demo", "requirements/dev.in"),
)


def lock_all() -> None:
    for inputs in sorted(REQUIREMENTS.glob("*/cpu.in")):
        _lock_release(inputs.parent)


def _lock_release(folder: Path) -> None:
    cpu = (REQUIREMENTS / "cpu.in", folder / "cpu.in")
    # The larger set comes first, so that adding it to an environment changes no version there.
    _resolve(folder / "cpu-slow.txt", *cpu, REQUIREMENTS / "slow.in")
    _resolve(folder / "cpu.txt", *cpu, "--constraints", folder / "cpu-slow.txt")
    # On a GPU, sglang's own metadata says what it needs.
    with tempfile.NamedTemporaryFile("w", suffix=".in") as sglang:
        print(f"sglang=={folder.name}", file=sglang, flush=True)
        try:
            _resolve(folder / "gpu.txt", sglang.name, "--no-emit-package", "sglang")
        except SetupError:
            # An index may lack a new release's kernels.
            if (folder / "gpu.txt").exists():
                raise
            say(f"{folder.name} has no GPU lock, so its GPU set-up follows sglang's own pins")


def _resolve(pins: Path, *arguments: str | Path) -> None:
    say(f"Resolving {pins.relative_to(ROOT)}")
    run(ensure_uv(), "pip", "compile", *_OPTIONS, *arguments, "--output-file", pins)

"""Resolves requirements/**/*.in into exact pins. Pins that still fit are kept."""

from __future__ import annotations

import shutil
import tempfile
from pathlib import Path

from devtools.envs.venvs import ensure_uv
from devtools.project import REQUIREMENTS, SetupError, shown
from devtools.steps import run, say

_OPTIONS = (
    *("--quiet", "--no-annotate", "--custom-compile-command", "make lock"),
    *("--python-version", "3.11", "--python-platform", "x86_64-manylinux_2_34"),
    *("pyproject.toml", "--all-extras", "requirements/dev.in"),
)


def lock_all() -> None:
    for inputs in sorted(REQUIREMENTS.glob("*/cpu.in")):
        lock_release(inputs.parent.name, inputs.parent)


def lock_release(
    release: str, folder: Path, *, neighbour: Path | None = None, slow: bool = False
) -> None:
    """Resolve the locks beside `folder`/cpu.in. That of the slow tests is made only if asked for.

    A lock that is new starts from the versions in the folder `neighbour`.
    """
    folder = folder.resolve()
    cpu: list[str | Path] = [REQUIREMENTS / "cpu.in", folder / "cpu.in"]
    if slow or (folder / "cpu-slow.txt").exists():
        # The larger set comes first, so that adding it to an environment changes no version there.
        _resolve(folder / "cpu-slow.txt", neighbour, *cpu, REQUIREMENTS / "slow.in")
        cpu += ["--constraints", folder / "cpu-slow.txt"]
    _resolve(folder / "cpu.txt", neighbour, *cpu)
    # On a GPU, sglang's own metadata says what it needs.
    with tempfile.NamedTemporaryFile("w", suffix=".in") as sglang:
        print(f"sglang=={release}", file=sglang, flush=True)
        gpu: list[str | Path] = [sglang.name, "--no-emit-package", "sglang"]
        if (excludes := folder / "gpu-excludes.in").exists():
            gpu += ["--excludes", excludes]
        try:
            _resolve(folder / "gpu.txt", neighbour, *gpu)
        except SetupError:
            # An index may lack a new release's kernels.
            if (folder / "gpu.txt").exists():
                raise
            say(
                f"{release} has no GPU lock, so its GPU set-up follows sglang's own pins. To lock "
                f"the rest, name what the index lacks in {shown(excludes)}."
            )


def _resolve(pins: Path, neighbour: Path | None, *arguments: str | Path) -> None:
    say(f"Resolving {shown(pins)}")
    seeds = [pins, neighbour / pins.name, neighbour / "cpu.txt"] if neighbour else [pins]
    with tempfile.TemporaryDirectory() as scratch:
        # uv prefers the versions that it finds in its output file.
        output = Path(scratch, pins.name)
        if seed := next(filter(Path.exists, seeds), None):
            shutil.copyfile(seed, output)
        run(ensure_uv(), "pip", "compile", *_OPTIONS, *arguments, "--output-file", output)
        shutil.copyfile(output, pins)

"""The virtual environments under .venvs/: one for each release and device, and two small ones."""

from __future__ import annotations

import os
import shutil
import sys
from pathlib import Path

from devtools.envs.host import check_host
from devtools.project import PATCHES, REQUIREMENTS, ROOT, VENVS, SetupError, shown, version_key
from devtools.steps import digest, exclusive, once, run

# What the pins and sglang's wheels allow. uv finds such a Python, or else fetches one.
_PYTHONS = ("3.11", "3.12", "3.13")
_GPU_PYTHONS = ("3.11", "3.12")  # outlines-core has no wheel for 3.13.


def ensure_uv() -> Path:
    folder, pins = VENVS / "uv", REQUIREMENTS / "uv.txt"

    def install(_was_cut_short: bool) -> None:
        run(sys.executable, "-m", "venv", folder)
        run(folder / "bin/python", "-m", "pip", "install", "-q", "--force-reinstall", "-r", pins)

    with exclusive(folder):
        once(folder / "installed.stamp", digest(pins), "Installing uv", install)
    return folder / "bin/uv"


class Venv:
    def __init__(self, name: str) -> None:
        self.folder = VENVS / name
        self.bin = self.folder / "bin"
        self._uv = ensure_uv()

    def environment(self) -> dict[str, str]:
        """The variables for a command that runs inside it."""
        # A server starts far slower without bytecode, and a nested make must not get our options.
        dropped = ("PYTHONDONTWRITEBYTECODE", "PYTHONHOME", "MAKEFLAGS", "MAKELEVEL", "MFLAGS")
        kept = {name: value for name, value in os.environ.items() if name not in dropped}
        path = os.pathsep.join([str(self.bin), kept.get("PATH", os.defpath)])
        return {**kept, "VIRTUAL_ENV": str(self.folder), "PATH": path}

    def create(self, pythons: tuple[str, ...] = _PYTHONS) -> None:
        """Start afresh if it is unfinished, lacks such a Python, or was made under another path."""
        stamp = self._stamp("created")
        has_python = any((self.bin / f"python{version}").exists() for version in pythons)
        if has_python and stamp.exists() and stamp.read_text() == str(ROOT):
            return
        shutil.rmtree(self.folder, ignore_errors=True)
        allowed = f">={pythons[0]},<3.{version_key(pythons[-1])[1] + 1}"
        try:
            run(self._uv, "venv", "--quiet", "--no-project", "--python", allowed, self.folder)
        except SetupError:
            raise SetupError(
                f"uv could not make {shown(self.folder)}, for the reason above. It needs Python "
                f"{' or '.join(pythons)}: if it found none, install one and run make again."
            ) from None
        stamp.write_text(str(ROOT))

    def install(self, step: str, inputs: str, title: str, *arguments: str | Path) -> None:
        def action(was_cut_short: bool) -> None:
            # uv takes a half-copied package for an installed one.
            again = ["--reinstall"] if was_cut_short else []
            run(self._uv, "pip", "install", "--python", self.folder, *again, *arguments)

        once(self._stamp(step), inputs, title, action)

    def install_pins(self, pins: Path) -> None:
        title = f"Installing {shown(pins)} (minutes, the first time)"
        # No bytecode: Python writes it at the first import, and most modules never have one.
        self.install(pins.stem, digest(pins), title, "--no-deps", "-r", pins)

    def install_project(self, requirement: str) -> None:
        # No --reinstall after an interruption: that would move the pinned packages that it needs.
        command = ("pip", "install", "--python", self.folder, "--editable", requirement)
        inputs = digest(ROOT / "pyproject.toml")
        once(
            self._stamp("project"),
            inputs,
            "Installing scale-seq",
            lambda _: run(self._uv, *command, "--reinstall-package", "sglang-scale-seq"),
        )

    def _stamp(self, step: str) -> Path:
        return self.folder / f"{step}.stamp"


def command_venv() -> Venv:
    """Just the `scale-seq` command."""
    venv = Venv("scale-seq")
    with exclusive(venv.folder):
        venv.create()
        venv.install_project(".")
    return venv


def server_venv(
    release: str,
    device: str,
    for_slow_tests: bool = False,
    *,
    locks: Path | None = None,
    patches: Path = PATCHES,
    wheel: Path | None = None,
    name: str = "",
) -> Venv:
    """That release of sglang with the stack applied, and what the tests need.

    The keywords are for a release on trial: its folder of locks, its stack, a local wheel, and
    the environment's own name under .venvs/.
    """
    pins = (locks or REQUIREMENTS / release).resolve() / f"{device}.txt"
    if device == "cpu" and not pins.exists():
        raise SetupError(f"{shown(pins)} is missing. `make adopt ONTO={release}` writes it.")
    # A copy, so that patching can never reach uv's cache through a hard link.
    source = wheel.resolve() if wheel else f"sglang=={release}"
    sglang = ("--only-binary=sglang", "--link-mode=copy", source)
    check_host(release, device)
    venv = Venv(name or f"{release}-{device}")
    with exclusive(venv.folder):
        venv.create(_GPU_PYTHONS if device == "gpu" else _PYTHONS)
        if pins.exists():
            venv.install_pins(pins)
            is_partial = pins.with_name(f"{device}-excludes.in").exists()
            rest: list[str | Path] = ["--constraints", pins] if is_partial else ["--no-deps"]
            venv.install("sglang", release, f"Installing sglang {release}", *rest, *sglang)
        else:
            title = f"Installing sglang {release} by its own pins, since it has no GPU lock here"
            venv.install("sglang", release, title, *sglang, "-r", REQUIREMENTS / "dev.in")
        if for_slow_tests:
            _add_slow_tools(venv, pins)
        venv.install_project(".[demo]")
        run(venv.bin / "scale-seq", "apply", "--patches", patches.resolve(), venv.folder)
    return venv


def _add_slow_tools(venv: Venv, pins: Path) -> None:
    locked, loose = pins.with_name(f"{pins.stem}-slow.txt"), REQUIREMENTS / "slow.in"
    if locked.exists():
        venv.install_pins(locked)
    else:
        title = f"Installing {shown(loose)}, which this release has not locked"
        venv.install("slow", digest(pins, loose), title, "-r", loose, "--constraints", pins)

"""The virtual environments under .venvs/: one for each release and device, and two small ones."""

from __future__ import annotations

import os
import shutil
import sys
from pathlib import Path

from devtools.project import PATCHES, REQUIREMENTS, ROOT, VENVS, SetupError
from devtools.steps import digest, exclusive, once, run

# What the pins and sglang's wheels allow. uv finds such a Python, or else fetches one.
_PYTHONS = ">=3.11,<3.14"
_COMPILE_SGLANG = (
    "import compileall, sysconfig;"
    "compileall.compile_dir(sysconfig.get_path('platlib') + '/sglang', quiet=2, workers=0)"
)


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

    def create(self) -> None:
        """Start afresh if it is unfinished, has lost its Python, or was made under another path."""
        stamp = self._stamp("created")
        if stamp.exists() and stamp.read_text() == str(ROOT) and (self.bin / "python").exists():
            return
        shutil.rmtree(self.folder, ignore_errors=True)
        run(self._uv, "venv", "--quiet", "--no-project", "--python", _PYTHONS, self.folder)
        stamp.write_text(str(ROOT))

    def install(self, step: str, inputs: str, title: str, *arguments: str | Path) -> None:
        def action(was_cut_short: bool) -> None:
            # uv takes a half-copied package for an installed one.
            again = ["--reinstall"] if was_cut_short else []
            run(self._uv, "pip", "install", "--python", self.folder, *again, *arguments)

        once(self._stamp(step), inputs, title, action)

    def install_pins(self, pins: Path) -> None:
        title = f"Installing {pins.relative_to(ROOT)} (minutes, the first time)"
        self.install(pins.stem, digest(pins), title, "--no-deps", "--compile-bytecode", "-r", pins)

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

    def patch_sglang(self) -> None:
        run(self.bin / "scale-seq", "apply", "--patches", PATCHES, self.folder)
        inputs = digest(*sorted(file for file in PATCHES.rglob("*") if file.is_file()))
        once(
            self._stamp("compiled"),
            inputs,
            "Compiling sglang's bytecode",
            lambda _: run(self.bin / "python", "-W", "ignore", "-c", _COMPILE_SGLANG),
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


def server_venv(release: str, device: str, for_slow_tests: bool = False) -> Venv:
    """That release of sglang with the stack applied, and what the tests need."""
    pins = REQUIREMENTS / release / f"{device}.txt"
    if device == "cpu" and not pins.exists():
        raise SetupError(
            f"{pins.relative_to(ROOT)} is missing. Put that release's torch and transformers "
            f"versions in requirements/{release}/cpu.in, then run `make lock`."
        )
    # A copy, so that patching can never reach uv's cache through a hard link.
    sglang = ("--only-binary=sglang", "--link-mode=copy", f"sglang=={release}")
    venv = Venv(f"{release}-{device}")
    with exclusive(venv.folder):
        venv.create()
        if pins.exists():
            venv.install_pins(pins)
            venv.install("sglang", release, f"Installing sglang {release}", "--no-deps", *sglang)
        else:
            title = f"Installing sglang {release} by its own pins, since it has no GPU lock here"
            tools = ("--compile-bytecode", "-r", REQUIREMENTS / "dev.in")
            venv.install("sglang", release, title, *sglang, *tools)
        if for_slow_tests:
            venv.install_pins(pins.with_name(f"{device}-slow.txt"))
        venv.install_project(".[demo]")
        venv.patch_sglang()
    return venv

"""Reads from a release's wheel what its CPU environment needs. This imports `packaging`."""

from __future__ import annotations

import ast
import zipfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

from devtools.envs.lock import lock_release
from devtools.project import REQUIREMENTS

_HEADER = "# From this release's wheel: its pins, and what it imports beyond ../cpu.in.\n"
_PLATFORM = {"sys_platform": "linux", "platform_machine": "x86_64", "extra": ""}
_SERVER_MODULES = ("sglang.srt.entrypoints.http_server", "sglang.srt.managers.scheduler")


def pin_release(wheel: Path, folder: Path, neighbour: Path, *, slow: bool = False) -> list[str]:
    """Write a release's cpu.in and locks into `folder`. Returns the lines of cpu.in.

    `neighbour` is another release's folder, whose locked versions are kept where they fit.
    """
    lines = cpu_inputs(wheel, neighbour)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "cpu.in").write_text(_HEADER + "".join(f"{line}\n" for line in lines))
    lock_release(str(parse_wheel_filename(wheel.name)[1]), folder, neighbour=neighbour, slow=slow)
    return lines


def cpu_inputs(wheel: Path, neighbour: Path) -> list[str]:
    """The wheel's pins of what a CPU environment holds, and the packages that it newly needs."""
    with zipfile.ZipFile(wheel) as archive:
        required = _requirements(archive)
        imported = {canonicalize_name(name) for name in _imported_at_start(archive)}
    shared = _names(REQUIREMENTS / "cpu.in")
    installed = shared | _names(neighbour / "cpu.txt")
    # The neighbour's own names include those added by hand, for imports inside functions.
    beyond = (imported | _names(neighbour / "cpu.in")) - shared
    return [
        name + pin
        for name, pin in sorted(required.items())
        if name in beyond or (pin and name in installed)
    ]


def _names(file: Path) -> set[str]:
    lines = (line.partition("#")[0].strip() for line in file.read_text().splitlines())
    return {canonicalize_name(Requirement(line).name) for line in lines if line}


def _requirements(archive: zipfile.ZipFile) -> dict[str, str]:
    info = next(path for path in zipfile.Path(archive).iterdir() if ".dist-info" in path.name)
    return {
        canonicalize_name(pin.name): str(pin.specifier)
        for pin in map(Requirement, metadata.PathDistribution(info).requires or [])
        if pin.marker is None or pin.marker.evaluate(_PLATFORM)
    }


def _imported_at_start(archive: zipfile.ZipFile) -> set[str]:
    """The top-level packages that the server's modules import, under no `if` or `try`."""
    files = {
        name.removesuffix(".py").removesuffix("/__init__").replace("/", "."): name
        for name in archive.namelist()
        if name.endswith(".py")
    }
    seen, waiting = set(), list(_SERVER_MODULES)
    while waiting:
        module = waiting.pop()
        if not module or module in seen:
            continue
        seen.add(module)
        waiting.append(module.rpartition(".")[0])
        if file := files.get(module):
            waiting += _plain_imports(archive.read(file), package=file.split("/")[:-1])
    return {module for module in seen if "." not in module}


def _plain_imports(source: bytes, package: list[str]) -> Iterator[str]:
    for node in ast.parse(source).body:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else []
            for alias in node.names:
                yield ".".join(filter(None, [*base, node.module, alias.name]))

"""Fetch sglang's wheels through pip, into a cache, and check their hashes."""

from __future__ import annotations

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from email.parser import BytesHeaderParser
from importlib.machinery import PathFinder
from pathlib import Path

from packaging.requirements import Requirement
from packaging.tags import Tag
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename
from packaging.version import InvalidVersion, Version

from scale_seq.errors import ToolError
from scale_seq.stack.series import Release

LATEST = "latest"
_KERNEL_PACKAGES = ("torch", "sglang-kernel", "sgl-fa3", "flashinfer-python", "transformers")
_PLATFORM = {"sys_platform": "linux", "platform_machine": "x86_64", "extra": ""}

# A release that is not pinned yet is taken for one fixed platform, so that every host gets the
# same file. pip does not widen a manylinux tag to older ones by itself.
_UNPINNED_TAGS = [Tag("cp312", "cp312", f"manylinux_2_{n}_x86_64") for n in range(45, 16, -1)]


def cache_folder() -> Path:
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("SCALE_SEQ_CACHE") or user_cache / "scale-seq")


def pinned_wheel(release: Release, local_wheel: Path | None = None) -> Path:
    """The release's wheel with its hash checked: `local_wheel`, else cached, else downloaded."""
    wheel = local_wheel or cache_folder() / release.wheel
    if local_wheel is None and not wheel.exists():
        tags = list(parse_wheel_filename(release.wheel)[3])
        return _download(f"sglang=={release.version}", tags, release)
    _check_hash(wheel, release, str(wheel), "Delete it or name another, then run this again.")
    return wheel


def unpinned_wheel(version: str) -> Path:
    """Download the wheel of any release, or of `latest`."""
    if version == LATEST:
        return _download("sglang", _UNPINNED_TAGS)
    try:
        Version(version)
    except InvalidVersion:
        raise ToolError(f"{version!r} is not a release. Give a version, or `{LATEST}`.") from None
    return _download(f"sglang=={version}", _UNPINNED_TAGS)


def release_of(wheel: Path) -> Release:
    """The entry that would pin this wheel."""
    try:
        name, version, _, _ = parse_wheel_filename(wheel.name)
    except (InvalidWheelFilename, InvalidVersion):
        raise ToolError(f"{wheel} is not named like a wheel. Keep its original name.") from None
    if name != "sglang":
        raise ToolError(f"{wheel} is a wheel of {name}. Give one of sglang.")
    return Release(str(version), wheel.name, _sha256(wheel), _kernel_pins(wheel))


def requirement_changes(old_wheel: Path, new_wheel: Path) -> list[str]:
    """What a reader must know of the dependencies, whose own code no rebase looks into."""
    old, new = _requirements(old_wheel), _requirements(new_wheel)
    changes = [
        f"{name}{old[name]} is now {new[name] or 'unpinned'}"
        for name in ("python", *_KERNEL_PACKAGES)
        if name in old and name in new and old[name] != new[name]
    ]
    for label, names in (("added", new.keys() - old), ("removed", old.keys() - new)):
        if names:
            changes.append(f"{label}: {', '.join(sorted(names))}")
    return changes


def _requirements(wheel: Path) -> dict[str, str]:
    """The versions that the wheel wants of Python and of each package, on x86-64 Linux."""
    try:
        with zipfile.ZipFile(wheel) as archive:
            name = next(n for n in archive.namelist() if n.endswith(".dist-info/METADATA"))
            metadata = BytesHeaderParser().parsebytes(archive.read(name))
    except (zipfile.BadZipFile, StopIteration):
        raise ToolError(f"{wheel} is cut off or is not a wheel. Download it again.") from None
    return {"python": metadata.get("Requires-Python", "")} | {
        canonicalize_name(pin.name): str(pin.specifier)
        for pin in map(Requirement, metadata.get_all("Requires-Dist", []))
        if pin.marker is None or pin.marker.evaluate(_PLATFORM)
    }


def _kernel_pins(wheel: Path) -> list[str]:
    return [name + pin for name, pin in _requirements(wheel).items() if name in _KERNEL_PACKAGES]


def _sha256(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()


def _check_hash(wheel: Path, release: Release, described_as: str, way_out: str) -> None:
    found = _sha256(wheel)
    if found != release.sha256:
        raise ToolError(
            f"{described_as} has SHA-256 {found}, but sglang {release.version} is pinned to "
            f"{release.sha256}. {way_out}"
        )


def _pip() -> list[str]:
    # Before Python 3.12, importlib.util.find_spec("pip") breaks a later `import setuptools`.
    if PathFinder.find_spec("pip"):
        return [sys.executable, "-m", "pip"]
    if program := shutil.which("pip") or shutil.which("pip3"):
        return [program]
    raise ToolError("pip is needed to download sglang. Install it, or give --wheel a local file.")


def _download(requirement: str, tags: list[Tag], pin: Release | None = None) -> Path:
    cache = cache_folder()
    cache.mkdir(parents=True, exist_ok=True)
    interpreter = tags[0].interpreter
    command = [
        *_pip(),
        *("download", requirement, "--no-deps", "--only-binary=:all:", "--ignore-requires-python"),
        f"--implementation={interpreter[:2]}",
        f"--python-version={interpreter[2:]}",
        f"--abi={tags[0].abi}",
        *(f"--platform={tag.platform}" for tag in tags),
    ]
    print(f"Downloading {requirement} with pip", file=sys.stderr)
    with tempfile.TemporaryDirectory(dir=cache) as scratch:
        done = subprocess.run(
            [*command, "--dest", scratch], capture_output=True, text=True, check=False
        )
        wheel = next(Path(scratch).glob("*.whl"), None)
        if done.returncode or wheel is None:
            reason = done.stderr.strip().rpartition("\n")[2]
            raise ToolError(
                f"pip could not download {requirement} ({reason}). Check the version and pip's "
                "index settings, or give --wheel a local file."
            )
        if pin:
            way_out = "It was discarded. Check which index pip uses, or give --wheel a good copy."
            _check_hash(wheel, pin, f"The download {wheel.name}", way_out)
        return wheel.replace(cache / wheel.name)

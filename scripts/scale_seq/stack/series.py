"""The patches/ folder: the supported releases and the series of each."""

from __future__ import annotations

import hashlib
import posixpath
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from scale_seq.errors import ToolError
from scale_seq.stack.patch import Patch, stays_inside

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

RELEASES_FILE = "releases.toml"
PACKAGED_PATCHES = Path(__file__).resolve().parents[1] / "patches"
_SOURCE_PATCHES = Path(__file__).resolve().parents[3] / "patches"
DEFAULT_PATCHES = PACKAGED_PATCHES if PACKAGED_PATCHES.is_dir() else _SOURCE_PATCHES


@dataclass(frozen=True)
class Release:
    version: str
    wheel: str
    sha256: str
    kernels: Sequence[str] = ()  # The release's own pins of the packages that `doctor` checks.

    def as_toml(self) -> str:
        pins = "".join(f'    "{pin}",\n' for pin in self.kernels)
        return (
            f'[releases."{self.version}"]\nwheel = "{self.wheel}"\nsha256 = "{self.sha256}"\n'
            f"kernels = [\n{pins}]\n"
        )


@dataclass(frozen=True)
class Series:
    """A release's patches, in order."""

    version: str
    patches: tuple[Patch, ...]

    @cached_property
    def digest(self) -> str:
        """A short name for this exact content."""
        return hashlib.sha256(b"".join(patch.content for patch in self.patches)).hexdigest()[:12]

    @cached_property
    def stock_blobs(self) -> dict[str, str | None]:
        """Each touched file's git id in the stock release; None for a file that the series adds."""
        return {c.path: c.blob_before for patch in reversed(self.patches) for c in patch.changes}

    @cached_property
    def patched_blobs(self) -> dict[str, str | None]:
        return {c.path: c.blob_after for patch in self.patches for c in patch.changes}


class Stack:
    """Reads a patches/ folder: by default the one that came with this package."""

    def __init__(self, root: Path | None = None) -> None:
        self.root = root or DEFAULT_PATCHES
        try:
            table = tomllib.loads(self.read(RELEASES_FILE).decode("utf-8-sig"))
            self.releases = {
                version: Release(version, entry["wheel"], entry["sha256"], entry.get("kernels", ()))
                for version, entry in table["releases"].items()
            }
            self.default_version: str = table["default"]
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ToolError(
                f"{self.root / RELEASES_FILE} is malformed ({error}). It needs a `default`, and "
                'a `wheel` and a `sha256` under each [releases."VERSION"].'
            ) from None

    @property
    def supported(self) -> str:
        return ", ".join(self.releases)

    def read(self, name: str) -> bytes:
        """A file of the stack with LF line ends, however git checked it out."""
        try:
            return (self.root / name).read_bytes().replace(b"\r\n", b"\n")
        except (FileNotFoundError, NotADirectoryError):
            raise ToolError(
                f"{self.root / name} is missing. Restore it, or give --patches the stack's folder."
            ) from None

    def release(self, version: str | None = None) -> Release:
        version = version or self.default_version
        if version not in self.releases:
            raise ToolError(
                f"sglang {version} is not supported (supported: {self.supported}). Pick one of "
                f"those, or carry the stack over with `scale-seq rebase --onto {version}`."
            )
        return self.releases[version]

    def patch_names(self, version: str) -> list[str]:
        """The paths under patches/ that a release's series file lists."""
        text = self.read(f"{version}/series").decode("utf-8-sig", errors="replace")
        entries = (line.strip() for line in text.splitlines())
        names = [posixpath.normpath(f"{version}/{entry}") for entry in entries if entry]
        for name in names:
            if not stays_inside(name) or names.count(name) > 1:
                raise ToolError(
                    f"{self.root / version / 'series'} lists {name} twice or from outside the "
                    "stack. List each patch once, relative to that file's folder."
                )
        return names

    def series(self, version: str) -> Series:
        names = self.patch_names(version)
        return Series(version, tuple(Patch(name, self.read(name)) for name in names))

    def all_series(self) -> list[Series]:
        return [self.series(version) for version in self.releases]

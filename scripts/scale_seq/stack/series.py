"""The patches/ folder: the supported releases and the series of each."""

from __future__ import annotations

import hashlib
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

from packaging.version import Version

from scale_seq.errors import ToolError
from scale_seq.stack.listing import Line, read_lines
from scale_seq.stack.new_files import Overlay, core_patches, read_overlay, release_patch
from scale_seq.stack.patch import FileChange, Patch

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

RELEASES_FILE = "releases.toml"
SERIES_FILE = "series"
STOCK_FILE = "stock"
PACKAGED_PATCHES = Path(__file__).resolve().parents[1] / "patches"
_SOURCE_PATCHES = Path(__file__).resolve().parents[3] / "patches"
DEFAULT_PATCHES = PACKAGED_PATCHES if PACKAGED_PATCHES.is_dir() else _SOURCE_PATCHES

_STOCK_ROW = re.compile(rb"^(?:-|([0-9a-f]{40})) (?:-|([0-9a-f]{40})) (.+)$", re.MULTILINE)
_shared_patch = lru_cache(maxsize=1024)(Patch)  # Most are in every release, and are parsed once.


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
    """A release's patches, in order. Paths are relative to the `sglang` package."""

    version: str
    patches: tuple[Patch, ...]
    # The release's generated `stock` file. None where the `index` lines are this release's own.
    stock_file: bytes | None = None

    @cached_property
    def digest(self) -> str:
        """A short name for this exact content."""
        return hashlib.sha256(b"".join(patch.content for patch in self.patches)).hexdigest()[:12]

    @cached_property
    def paths(self) -> tuple[str, ...]:
        return tuple(self._changes)

    @cached_property
    def added_paths(self) -> tuple[str, ...]:
        """The files that the series creates."""
        return tuple(p for p, changes in self._changes.items() if changes[0].blob_before is None)

    @cached_property
    def upstream_paths(self) -> tuple[str, ...]:
        """The files of the stock release that the series changes."""
        return tuple(path for path in self.paths if path not in self.added_paths)

    @cached_property
    def edited_paths(self) -> tuple[str, ...]:
        """The files that no one patch gives in full. The `stock` file has their ids."""
        return tuple(p for p, changes in self._changes.items() if changes[-1].blob_before)

    @cached_property
    def stock_blobs(self) -> dict[str, str | None]:
        """Each touched file's git id in the stock release; None for a file that the series adds."""
        return {path: stock for path, (stock, _) in self._blobs.items()}

    @cached_property
    def patched_blobs(self) -> dict[str, str | None]:
        """Each touched file's git id once the series is on the stock release."""
        return {path: patched for path, (_, patched) in self._blobs.items()}

    @cached_property
    def _changes(self) -> dict[str, list[FileChange]]:
        changes: dict[str, list[FileChange]] = {}
        for patch in self.patches:
            for change in patch.changes:
                changes.setdefault(change.path, []).append(change)
        return changes

    @cached_property
    def _blobs(self) -> dict[str, tuple[str | None, str | None]]:
        blobs = {p: (c[0].blob_before, c[-1].blob_after) for p, c in self._changes.items()}
        if self.stock_file is None:
            return blobs
        recorded = {
            path.decode(): (stock.decode() or None, patched.decode() or None)
            for stock, patched, path in _STOCK_ROW.findall(self.stock_file)
        }
        if recorded.keys() != set(self.edited_paths):
            raise ToolError(
                f"The stack's {self.version}/{STOCK_FILE} is missing or does not match its "
                "patches. Run `scale-seq export --regenerate`."
            )
        return blobs | recorded


class Stack:
    """Reads a patches/ folder: by default the one that came with this package."""

    def __init__(self, root: Path | None = None) -> None:
        self.root = root or DEFAULT_PATCHES
        try:
            table = tomllib.loads(self.read(RELEASES_FILE).decode("utf-8-sig"))
            self.releases = {
                version: Release(version, entry["wheel"], entry["sha256"], entry.get("kernels", ()))
                for version, entry in sorted(table["releases"].items(), key=lambda e: Version(e[0]))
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

    def editable(self) -> Stack:
        """An installed package's own copy of the patches is never the one to edit."""
        if self.root != PACKAGED_PATCHES:
            return self
        if Path("patches", RELEASES_FILE).is_file():
            return Stack(Path("patches").resolve())
        raise ToolError(
            "This scale-seq is an installed package, and will not write into itself. Run it in a "
            "clone of sglang-scale-seq, or give --patches the clone's patches folder."
        )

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

    @cached_property
    def overlay(self) -> Overlay:
        return read_overlay(self.root)

    @cached_property
    def core(self) -> tuple[Patch, ...]:
        """From the overlay as it is now. The copies in core/ are for `git am`."""
        return core_patches(self.overlay)

    @cached_property
    def lines(self) -> list[Line]:
        """Every line of patches/series."""
        generated = {patch.name for patch in self.core}
        return read_lines(self.read(SERIES_FILE), self.root / SERIES_FILE, self.releases, generated)

    def series(self, version: str) -> Series:
        listed = (self._patch(line.name) for line in self.lines if line.covers(version))
        stock = f"{version}/{STOCK_FILE}"
        recorded = self.read(stock) if (self.root / stock).exists() else b""
        return Series(version, (release_patch(version), *self.core, *listed), recorded)

    def all_series(self) -> list[Series]:
        return [self.series(version) for version in self.releases]

    def touched_paths(self) -> set[str]:
        """The files that the stack adds or changes on any release."""
        return {path for series in self.all_series() for path in series.paths}

    def _patch(self, name: str) -> Patch:
        return _shared_patch(name, self.read(name))

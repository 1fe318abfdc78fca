"""core/ and each release's folder, which follow from the overlay, the series and the wheels."""

from __future__ import annotations

import posixpath
import tempfile
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from scale_seq import transaction
from scale_seq.errors import ToolError
from scale_seq.git import Git, GitError, blob_id
from scale_seq.stack.draft import Draft
from scale_seq.stack.patch import CORE, PACKAGE_PREFIX, RELEASE_PATCH, Patch
from scale_seq.stack.rehearsal import Files
from scale_seq.stack.series import SERIES_FILE, STOCK_FILE, Release, Series, Stack
from scale_seq.stack.wheels import pinned_wheel

_STOCK_HEADING = (
    "# Generated. The git id of each file that the series edits: stock, then patched.\n"
)


class Misfit(ToolError):
    """A patch does not apply to a release."""

    def __init__(self, patch: Patch, version: str, detail: str) -> None:
        self.patch = patch
        self.version = version
        reason = "; ".join(line.removeprefix("error: ") for line in detail.splitlines())
        self.cause = f"{patch.name} does not apply to sglang {version} ({reason})."
        super().__init__(
            f"{self.cause} No file was changed. Restore the patch, or correct its range in "
            f"patches/{SERIES_FILE}."
        )


@dataclass(frozen=True)
class ExportResult:
    root: Path
    written: list[str]
    deleted: list[str]
    warnings: list[str]
    notes: list[str]  # Which releases got what.

    @classmethod
    def of(cls, root: Path, changes: Files, warnings: list[str], notes: list[str]) -> ExportResult:
        written = [name for name, content in changes.items() if content is not None]
        return cls(root, written, sorted(changes.keys() - written), warnings, notes)


def regenerate(stack: Stack, *, check: bool = False) -> ExportResult:
    """Try each release's series on its wheel and write its folder. `check` only reports."""
    stack = stack.editable()
    with transaction.exclusive(stack.root):
        if not check:
            transaction.recover(stack.root)
        draft = Draft(Stack(stack.root))
        stock_files = {}
        for version, release in draft.releases.items():
            series = draft.series(version)
            stock_files[version] = stock_file(series, read_stock(release, series.paths))
        changes = changed_files(draft, stock_files)
        if not check:
            transaction.write_all(stack.root, changes)
    return ExportResult.of(stack.root, changes, [], [])


def read_stock(release: Release, paths: Iterable[str]) -> Files:
    """These files of a release, out of its wheel."""
    with zipfile.ZipFile(pinned_wheel(release)) as archive:
        names = set(archive.namelist())
        return {p: archive.read(f"sglang/{p}") if f"sglang/{p}" in names else None for p in paths}


def patched(series: Series, stock: Files) -> Files:
    """The touched files after the series. Raises `Misfit` for the first patch that fails."""
    with tempfile.TemporaryDirectory(prefix="scale-seq-") as scratch:
        git, package = Git(Path(scratch)), Path(scratch, PACKAGE_PREFIX)
        for path in series.paths:
            if (content := stock[path]) is not None:
                (package / path).parent.mkdir(parents=True, exist_ok=True)
                (package / path).write_bytes(content)
        for patch in series.patches:
            try:
                git.run("apply", "--whitespace=nowarn", stdin=patch.content)
            except GitError as error:
                raise Misfit(patch, series.version, error.detail) from None
        return {path: transaction.read_if_present(package / path) for path in series.paths}


def stock_file(series: Series, stock: Files) -> bytes:
    """A file that one patch adds is left out, so that edits of the overlay change nothing here."""
    after = patched(series, stock)
    rows = (
        f"{blob_id(stock[path]) or '-'} {blob_id(after[path]) or '-'} {path}\n"
        for path in sorted(series.edited_paths)
    )
    return (_STOCK_HEADING + "".join(rows)).encode()


def changed_files(draft: Draft, stock_files: dict[str, bytes]) -> Files:
    """The files under patches/ that differ from the draft; None for one to delete."""
    stack = draft.stack
    wanted: Files = {f"{CORE}/{file.name}": None for file in stack.root.glob(f"{CORE}/*.patch")}
    wanted |= draft.source_files()
    for file in stack.root.glob(f"[0-9]*/{STOCK_FILE}"):  # Also of a release that was dropped.
        folder = file.parent.name
        wanted |= {f"{folder}/{name}": None for name in (SERIES_FILE, RELEASE_PATCH, STOCK_FILE)}
    for version in draft.releases:
        patches = draft.series(version).patches
        listing = "".join(f"{posixpath.relpath(patch.name, version)}\n" for patch in patches)
        wanted[f"{version}/{SERIES_FILE}"] = listing.encode()
        wanted |= {p.name: p.content for p in patches if p.is_generated or p.is_core}
        wanted[f"{version}/{STOCK_FILE}"] = stock_files[version]
    present = {name: stack.read(name) for name in wanted if (stack.root / name).exists()}
    return {name: new for name, new in wanted.items() if present.get(name) != new}

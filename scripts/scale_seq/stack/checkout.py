"""A git repository of one sglang wheel, with one commit a patch on top."""

from __future__ import annotations

import hashlib
import json
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from scale_seq.errors import ToolError
from scale_seq.git import TOOL_EMAIL, TOOL_NAME, Git, GitError
from scale_seq.stack.new_files import release_patch
from scale_seq.stack.patch import Patch, stays_inside
from scale_seq.stack.series import Release, Series, Stack
from scale_seq.stack.wheels import pinned_wheel

BASE_REF = "refs/tags/upstream"
BRANCH = "scale-seq"
TRAILER = re.compile(r"^Patch-File:[ \t]*(.*?)[ \t]*$", re.MULTILINE)

_RECORD_FILE = ".git/scale-seq.json"
_RECORD_FORMAT = 2
# Build products, which upstream's git tree lacks. They are unpacked but not tracked.
_BUILT_FILE = re.compile(r"sglang/_version\.py|.*\.so")
_IGNORED = "/python/sglang/_version.py\n*.so\n__pycache__/\n.mypy_cache/\n.ruff_cache/\n"


@dataclass(frozen=True)
class Known:
    """A patch when the checkout last agreed with patches/."""

    stored_sha256: str  # Of its file there.
    content: bytes  # A patch that equals its commit.
    specifiers: str | None = None  # The commit's `Releases:` line.

    @classmethod
    def of(cls, content: bytes) -> Known:
        return cls(fingerprint(content), content)


@dataclass
class Checkout:
    folder: Path
    release: Release
    known: dict[str, Known]  # By name, in the order of the commits.
    rebased_from: str | None = None

    @property
    def git(self) -> Git:
        return Git(self.folder)

    @classmethod
    def of(
        cls, folder: Path, release: Release, series: Series, rebased_from: str | None = None
    ) -> Checkout:
        """The record of a new checkout, whose commits were made from `series`."""
        known = {p.name: Known.of(p.content) for p in series.patches if not p.is_generated}
        return cls(folder, release, known, rebased_from)

    @classmethod
    def open(cls, path: Path) -> Checkout:
        """The checkout that holds `path`."""
        path = path.resolve()
        folder = next((p for p in (path, *path.parents) if (p / _RECORD_FILE).is_file()), None)
        if folder is None or not path.exists():
            raise ToolError(f"{path} is not a checkout. Name one that `scale-seq checkout` made.")
        try:
            record = json.loads((folder / _RECORD_FILE).read_bytes())
            if record["format"] > _RECORD_FORMAT:
                raise ToolError(f"A newer scale-seq made {folder}. Upgrade sglang-scale-seq.")
            if record["format"] < _RECORD_FORMAT:
                raise ToolError(
                    f"scale-seq 0.1.0 made {folder}. Make a new checkout, and bring your commits "
                    "over with `git format-patch` and `git am`."
                )
            release = Release(**record["release"])
            return cls(folder, release, _read_known(record), record["rebased_from"])
        except (ValueError, KeyError, TypeError, AttributeError):
            raise ToolError(
                f"{folder / _RECORD_FILE} is damaged. Make a new checkout, and copy the file "
                "from there."
            ) from None

    def save(self) -> None:
        record = {
            "format": _RECORD_FORMAT,
            "release": asdict(self.release),
            "known": {
                name: asdict(known) | {"content": known.content.decode("latin-1")}
                for name, known in self.known.items()
            },
            "rebased_from": self.rebased_from,
        }
        draft = self.folder / f"{_RECORD_FILE}.draft"
        draft.write_text(json.dumps(record, indent=2) + "\n")
        draft.replace(self.folder / _RECORD_FILE)

    def require_settled(self) -> None:
        """Refuse while git is in the middle of something, or the base is not under HEAD."""
        if any((self.folder / ".git" / name).exists() for name in ("rebase-merge", "rebase-apply")):
            raise ToolError(
                f"A rebase is under way in {self.folder}. Resolve its conflicts, `git add` the "
                "files and run `git rebase --continue` there first."
            )
        if self.git.attempt("merge-base", "--is-ancestor", BASE_REF, "HEAD") is None:
            raise ToolError(
                f"HEAD of {self.folder} is not on top of {BASE_REF}, the stock release. Run "
                f"`git rebase upstream` there, or put that tag back on the commit "
                f"'sglang {self.release.version}'."
            )


def create_checkout(
    stack: Stack, folder: Path, version: str | None = None, local_wheel: Path | None = None
) -> Series:
    """Make a checkout in `folder`, and return the series that it holds."""
    release = stack.release(version)
    series = stack.series(release.version)
    with new_repository(folder) as git:
        wheel = pinned_wheel(release, local_wheel)
        import_wheel(git, wheel, release.version, BASE_REF)
        commit_series(git, series, BASE_REF, release.version)
        unpack_built_files(wheel, git.folder)
        Checkout.of(git.folder, release, series).save()
    return series


def fingerprint(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _read_known(record: dict[str, Any]) -> dict[str, Known]:
    return {
        name: Known(**entry | {"content": entry["content"].encode("latin-1")})
        for name, entry in record["known"].items()
    }


@contextmanager
def new_repository(folder: Path) -> Iterator[Git]:
    """An empty repository that appears at `folder` only if the block succeeds."""
    folder = folder.resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ToolError(f"{folder} exists and is not empty. Name a new folder, or remove this one.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=f".{folder.name}-") as scratch:
        git = Git(Path(scratch) / "checkout")
        git.folder.mkdir()
        git.run("init", "--quiet", "--template=", f"--initial-branch={BRANCH}")
        git.run("config", "core.autocrlf", "false")
        git.run("config", "merge.conflictStyle", "diff3")
        git.run("config", "merge.directoryRenames", "false")
        (git.folder / ".git/info").mkdir(exist_ok=True)
        (git.folder / ".git/info/exclude").write_text(_IGNORED)
        yield git
        if folder.exists():  # It may be some shell's working directory, so fill it in place.
            for entry in git.folder.iterdir():
                shutil.move(entry, folder)
        else:
            git.folder.rename(folder)


def import_wheel(git: Git, wheel: Path, version: str, ref: str) -> None:
    """Commit the wheel's package as python/sglang/, under `ref`. The commit's id is repeatable."""

    def data(content: bytes) -> bytes:
        return b"data %d\n%b\n" % (len(content), content)

    stream = [
        f"commit {ref}\ncommitter {TOOL_NAME} <{TOOL_EMAIL}> 0 +0000\n".encode(),
        data(f"sglang {version}\n".encode()),
    ]
    for entry, content in _package_files(wheel, built=False):
        mode = "100755" if entry.external_attr >> 16 & 0o100 else "100644"
        stream += [f"M {mode} inline python/{entry.filename}\n".encode(), data(content)]
    git.run("-c", "pack.compression=1", "fast-import", "--quiet", stdin=b"".join(stream))


def unpack_built_files(wheel: Path, folder: Path) -> None:
    for entry, content in _package_files(wheel, built=True):
        file = folder / "python" / entry.filename
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)


def commit_series(git: Git, series: Series, base: str, version: str) -> None:
    """Check out `base` and commit each patch, with a trailer that files it under `version`."""
    git.run("reset", "--quiet", "--hard", base)
    for patch in series.patches:
        try:
            git.run(
                *("am", "--keep", "--whitespace=nowarn", "--committer-date-is-author-date"),
                stdin=_with_trailer(patch, version),
            )
        except GitError as error:
            reason = "; ".join(line for line in error.detail.splitlines() if "hint:" not in line)
            raise ToolError(
                f"{patch.name} does not apply to sglang {series.version} ({reason}). "
                "Restore the patch, and make the change in a checkout instead."
            ) from None


def _with_trailer(patch: Patch, version: str) -> bytes:
    if patch.is_generated:
        patch = release_patch(version)
    mail_headers = patch.header.partition("\n\n")[0]
    return f"{mail_headers}\n\n{patch.body}\n\nPatch-File: {patch.name}\n\n".encode() + patch.diff


def _package_files(wheel: Path, built: bool) -> Iterator[tuple[zipfile.ZipInfo, bytes]]:
    try:
        with zipfile.ZipFile(wheel) as archive:
            for entry in archive.infolist():
                name = entry.filename
                in_package = name.startswith("sglang/") and stays_inside(name)
                if in_package and not entry.is_dir() and bool(_BUILT_FILE.fullmatch(name)) == built:
                    yield entry, archive.read(entry)
    except zipfile.BadZipFile as error:
        raise ToolError(f"{wheel} is damaged ({error}). Download it again.") from None

"""Change several files under one folder, all or nothing.

New contents and links to the old files are staged first, so a full disk stops the work before a
file has changed. A journal then covers the renames: while it exists, `recover` undoes them. Files
are only ever replaced by renaming, never opened for writing, so their other hard links keep the
old content.
"""

from __future__ import annotations

import json
import os
import shutil
import signal
import stat
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from scale_seq.errors import ToolError
from scale_seq.git import blob_id

STAGING = ".scale-seq-staging"
_JOURNAL = "journal.json"
_JOURNAL_FORMAT = 1


def read_if_present(file: Path) -> bytes | None:
    try:
        return file.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return None


def is_interrupted(root: Path) -> bool:
    """Whether a change is under way, or was killed after it had begun to replace files."""
    return (root / STAGING / _JOURNAL).exists()


def exclusive(root: Path) -> AbstractContextManager[None]:
    """Wait for other commands, and keep them out of `root`."""
    return _lock(root, is_shared=False)


def shared(root: Path) -> AbstractContextManager[None]:
    """Wait until nothing is changing `root`, and keep it so."""
    return _lock(root, is_shared=True)


@contextmanager
def _lock(root: Path, is_shared: bool) -> Iterator[None]:
    """The lock leaves no file and ends with the process."""
    if os.name == "nt":  # Windows cannot lock a folder; creating STAGING is the only guard.
        yield
        return
    import fcntl

    kind = fcntl.LOCK_SH if is_shared else fcntl.LOCK_EX
    descriptor = os.open(root, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            print(f"Waiting for another scale-seq to finish with {root}", file=sys.stderr)
            fcntl.flock(descriptor, kind)
        yield
    finally:
        os.close(descriptor)


def require_writable(root: Path, paths: Mapping[str, object]) -> None:
    folders = {root} | {next(p for p in (root / path).parents if p.exists()) for path in paths}
    for folder in sorted(folders):
        # The mode is checked too, because os.access lets the superuser write anywhere.
        if not os.access(folder, os.W_OK) or not folder.stat().st_mode & 0o222:
            raise ToolError(
                f"{folder} is read-only. Make it writable, run this as its owner, or work on a "
                "copy of your own."
            )


def write_all(
    root: Path,
    contents: Mapping[str, bytes | None],
    finish: Callable[[], None] | None = None,
    note: Sequence[str] = (),
) -> None:
    """Give each path its content, or delete it for None. Call this under `exclusive`.

    `finish` runs once the files are in place; if it raises, they are put back. `note` goes into
    the journal, for whoever must undo `finish` after a kill.
    """
    changes = {path: new for path, new in contents.items() if read_if_present(root / path) != new}
    require_writable(root, changes)
    staging = root / STAGING
    with _signals_deferred():
        try:
            _stage(root, changes, note)
            for index, (path, content) in enumerate(changes.items()):
                if content is None:
                    (root / path).unlink()
                else:
                    (root / path).parent.mkdir(parents=True, exist_ok=True)
                    os.replace(staging / f"{index}.new", root / path)
            for path in changes:
                _tidy_if_absent(root, path)
            if finish:
                finish()
            (staging / _JOURNAL).unlink()
        except OSError as error:
            raise ToolError(
                f"Could not write to {root}: {error.strerror}. No file was changed. "
                "Free some space or fix the permissions, then run this again."
            ) from None
        finally:
            recover(root)


def read_note(root: Path) -> list[str] | None:
    """The note of an unfinished change. scale-seq 0.1.0 wrote none."""
    return _read_journal(root / STAGING).get("note")


def recover(root: Path) -> bool:
    """Undo an unfinished change and say whether there was one. Call this under `exclusive`."""
    staging = root / STAGING
    entries = _read_journal(staging)["files"]
    for index, (path, new_blob) in enumerate(entries):
        # Any other content means that the file was not reached, or was replaced since.
        if blob_id(read_if_present(root / path)) == new_blob:
            old = staging / f"{index}.old"
            if os.path.lexists(old):
                (root / path).parent.mkdir(parents=True, exist_ok=True)
                os.replace(old, root / path)
            else:
                (root / path).unlink(missing_ok=True)
        _tidy_if_absent(root, path)
    if staging.exists():
        (staging / _JOURNAL).unlink(missing_ok=True)
        shutil.rmtree(staging)
    return bool(entries)


def _stage(root: Path, changes: Mapping[str, bytes | None], note: Sequence[str]) -> None:
    staging = root / STAGING
    staging.mkdir()
    for index, (path, content) in enumerate(changes.items()):
        file, mode = root / path, 0o644
        if file.exists():
            mode = stat.S_IMODE(file.stat().st_mode)
            try:
                os.link(file, staging / f"{index}.old", follow_symlinks=False)
            except (OSError, NotImplementedError):  # A file system without hard links.
                shutil.copy2(file, staging / f"{index}.old", follow_symlinks=False)
        if content is not None:
            (staging / f"{index}.new").write_bytes(content)
            (staging / f"{index}.new").chmod(mode)
    entries = [[path, blob_id(content)] for path, content in changes.items()]
    draft = staging / "journal.draft"
    draft.write_text(json.dumps({"format": _JOURNAL_FORMAT, "files": entries, "note": note}))
    draft.replace(staging / _JOURNAL)


def _read_journal(staging: Path) -> dict[str, Any]:
    content = read_if_present(staging / _JOURNAL)
    try:
        journal = json.loads(content) if content else {"files": []}
        return {**journal, "files": [(path, blob) for path, blob in journal["files"]]}
    except (ValueError, KeyError, TypeError):
        raise ToolError(
            f"{staging / _JOURNAL} is damaged, so an interrupted change cannot be undone. "
            f"Delete {staging}, and restore or reinstall the folder that holds it."
        ) from None


def _tidy_if_absent(root: Path, path: str) -> None:
    """Remove a deleted module's bytecode, and the folders that this leaves empty."""
    file = root / path
    if file.exists():
        return
    bytecode = file.parent / "__pycache__"
    with suppress(OSError):
        for compiled in bytecode.glob(f"{file.stem}.*.pyc"):
            compiled.unlink()
        if os.listdir(file.parent) == [bytecode.name]:
            shutil.rmtree(bytecode)
        bytecode.rmdir()
    for folder in list(Path(path).parents)[:-1]:
        with suppress(OSError):
            (root / folder).rmdir()


@contextmanager
def _signals_deferred() -> Iterator[None]:
    """Let Ctrl-C and a polite kill take effect only once the folder is whole again."""
    if os.name == "nt":
        yield
        return
    before = signal.pthread_sigmask(
        signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
    )
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)

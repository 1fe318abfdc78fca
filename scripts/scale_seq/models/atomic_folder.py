"""Make a folder all at once or not at all."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from scale_seq.errors import ToolError


def is_vacant(folder: Path) -> bool:
    return not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))


@contextmanager
def workspace(folder: Path) -> Iterator[Path]:
    """An empty folder beside `folder`, in which to make it and from which to rename it.

    One process has it at a time, so whatever it holds at the start was left by a killed run.
    """
    if folder.is_mount():
        raise ToolError(f"{folder} is a mount point. Name a new folder inside it.")
    scratch = folder.with_name(f".{folder.name}.unfinished")
    scratch.mkdir(parents=True, exist_ok=True)
    with FileLock(scratch / "lock"):
        work = scratch / "work"
        try:
            shutil.rmtree(work, ignore_errors=True)
            work.mkdir(parents=True)
            yield work
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

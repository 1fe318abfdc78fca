"""Folders that a trainer may write to, or move a link to, while the server reads them."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from sglang.srt.scale_seq.rules.checkpoint import BadCheckpoint

CHANGED = "its files changed while they were read; try again once they are written"


def resolved(path: str) -> str:
    """Where a folder's link points now. Anything else, such as a name on the Hub, stays."""
    return os.path.realpath(path) if os.path.isdir(path) else path


class Watch:
    """Notes which files match now, and when each was written."""

    def __init__(self, folder: str | Path, pattern: str) -> None:
        self._folder, self._pattern = Path(folder) if os.path.isdir(folder) else None, pattern
        self._before = self._stamps()

    def check(self) -> None:
        if self._stamps() != self._before:
            raise BadCheckpoint(CHANGED)

    def _stamps(self) -> dict[Path, tuple[int, int, int]]:
        stamps = {}
        for file in self._folder.glob(self._pattern) if self._folder else ():
            with suppress(OSError):
                status = file.stat()
                stamps[file] = status.st_ino, status.st_size, status.st_mtime_ns
        return stamps

"""Find a release's stock files, which a three-way merge starts from."""

from __future__ import annotations

import zipfile
from dataclasses import dataclass
from functools import cached_property

from scale_seq.errors import ToolError
from scale_seq.git import Git, GitError, blob_id
from scale_seq.install.record import Record
from scale_seq.install.target import Target
from scale_seq.stack.series import Stack
from scale_seq.stack.wheels import cache_folder, pinned_wheel


@dataclass
class StockFiles:
    stack: Stack
    target: Target
    may_download: bool = True

    def at_hand(self, record: Record, path: str) -> bytes | None:
        """From the history of the target's repository, or from a cached wheel."""
        content = self.in_history(record.stock_blobs[path])
        release = self.stack.releases.get(record.release)
        if content is None and release and (cache_folder() / release.wheel).exists():
            return self._from_wheel(record, path)
        return content

    def download(self, record: Record, path: str) -> bytes | None:
        return self._from_wheel(record, path) if self.may_download else None

    def in_history(self, blob: str | None) -> bytes | None:
        try:
            return self._git.run("cat-file", "blob", blob) if self._git and blob else None
        except GitError:
            return None

    @cached_property
    def _git(self) -> Git | None:
        return self.target.git()

    @cached_property
    def _wheels(self) -> dict[str, zipfile.ZipFile | None]:
        return {}

    def _from_wheel(self, record: Record, path: str) -> bytes | None:
        if record.release not in self._wheels:
            try:
                file = pinned_wheel(self.stack.release(record.release))
                self._wheels[record.release] = zipfile.ZipFile(file)
            except ToolError:  # Offline, for one. The caller goes by the patches' context.
                self._wheels[record.release] = None
        wheel = self._wheels[record.release]
        if wheel is None or f"sglang/{path}" not in wheel.NameToInfo:
            return None
        content = wheel.read(f"sglang/{path}")
        return content if blob_id(content) == record.stock_blobs[path] else None

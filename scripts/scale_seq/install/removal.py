"""Work out what a set of files is without the stack, keeping everyone else's changes."""

from __future__ import annotations

from dataclasses import dataclass, field

from scale_seq.install.applied import Applied, Read
from scale_seq.install.merge import Conflict, ended_like, has_blob, merge, unix
from scale_seq.install.record import RECORD_FILE
from scale_seq.install.stock import StockFiles
from scale_seq.stack.rehearsal import Files


@dataclass
class Removal:
    """Nothing is written. Without a stack, it is empty."""

    read_before: Read
    applied: Applied | None = None
    is_live: bool = False  # False if only our added files were left.
    is_whole: bool = False  # Every change of the stack was there.
    files: Files = field(default_factory=dict)  # In a conflict, what `--force` would leave.
    conflicts: list[str] = field(default_factory=list)  # Upstream's files, edited in our lines.
    edited_additions: list[str] = field(default_factory=list)  # Our own files, edited.

    def read(self, path: str) -> bytes | None:
        return self.files[path] if path in self.files else self.read_before(path)


def plan_removal(applied: Applied | None, read: Read, stock: StockFiles) -> Removal:
    if applied is None:
        return Removal(read)
    is_live = not applied.is_obsolete(read)
    removal = Removal(read, applied, is_live, is_live, {RECORD_FILE: None})
    for path, blob in applied.blobs.items():
        current = read(path)
        is_untouched = has_blob(current, blob)
        if applied.is_added(path):
            removal.files[path] = None
            if current is not None and not is_untouched:
                removal.edited_additions.append(path)
            # An edit of a file that was only recognised may as well be another stack's version.
            is_there = is_untouched or (current is not None and not applied.is_guessed)
            removal.is_whole &= is_there
        elif is_live:
            try:
                removal.files[path] = without = _take_out(applied, path, current, stock)
            except Conflict as conflict:
                removal.files[path] = conflict.forced
                removal.conflicts.append(path)
                removal.is_whole = False
            else:
                is_there = is_untouched or applied.record.accounts_for(path, without, current)
                removal.is_whole &= is_there
    return removal


def as_applied(applied: Applied, path: str, stock: StockFiles) -> bytes | None:
    """A file as the stack left it, if that can be had."""
    receipt, blob = applied.receipt, applied.blobs[path]
    if receipt and path in receipt.patched:
        return receipt.patched[path]
    if receipt and (original := receipt.originals[path]) is not None:
        patched = ended_like(original, applied.record.patch(path, unix(original)))
        if has_blob(patched, blob):
            return patched
    return stock.in_history(blob)


def _take_out(
    applied: Applied, path: str, current: bytes | None, stock: StockFiles
) -> bytes | None:
    if applied.receipt is None:
        return _reverse(applied, path, current, stock)
    original = applied.receipt.originals[path]
    if current in (None, original) or has_blob(current, applied.blobs[path]):
        return original
    patched = as_applied(applied, path, stock)
    if patched is None:
        raise Conflict(original)
    return merge(current, patched, original, undoing=True)


def _reverse(applied: Applied, path: str, current: bytes | None, stock: StockFiles) -> bytes | None:
    record = applied.record
    if has_blob(current, record.stock_blobs[path]):
        return current
    by_context = ended_like(current, record.patch(path, unix(current), reverse=True))
    if has_blob(by_context, record.stock_blobs[path]):
        return by_context
    original = stock.at_hand(record, path)
    if original is None and by_context is not None:
        return by_context
    if original is None and (original := stock.download(record, path)) is None:
        raise Conflict(current)
    if current is None:
        return original
    return merge(current, record.patch(path, original), original, undoing=True)

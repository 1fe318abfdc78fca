"""Recognise the stack that a set of files holds, whoever put it there."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from scale_seq.git import blob_id
from scale_seq.install.merge import has_blob, unix
from scale_seq.install.receipt import Receipt
from scale_seq.install.record import RECORD_FILE, Record, released_records
from scale_seq.stack.series import Series, Stack

# Gives a file of the package, on disk or in a commit.
Read = Callable[[str], bytes | None]

_OUR_NAME = "scale_seq"


@dataclass(frozen=True)
class Applied:
    record: Record
    receipt: Receipt | None = None
    is_guessed: bool = False  # From the files' hashes, with neither a receipt nor a record there.

    @property
    def blobs(self) -> dict[str, str | None]:
        """The files as the stack left them."""
        blobs = (self.receipt or self.record).patched_blobs
        return {path: blob for path, blob in blobs.items() if path != RECORD_FILE}

    def is_added(self, path: str) -> bool:
        return self.record.stock_blobs[path] is None

    def changed_files(self, read: Read) -> list[str]:
        return [path for path, blob in self.blobs.items() if not has_blob(read(path), blob)]

    def is_obsolete(self, read: Read) -> bool:
        """Whether an installer or git has since replaced sglang: no trace of a hook is left."""
        hooked = {path: read(path) for path in self.blobs if not self.is_added(path)}
        if not hooked or any(_OUR_NAME.encode() in (text or b"") for text in hooked.values()):
            return False
        if any(_OUR_NAME in diff for diffs in self.record.diffs.values() for diff in diffs):
            return True  # Even if a file is as we left it: upstream may have taken that fix.
        return not any(has_blob(text, self.blobs[path]) for path, text in hooked.items())


def find_applied(stack: Stack, read: Read, receipt: Receipt | None) -> Applied | None:
    """The stack that fits the files best. A receipt is not tracked, so it can be another's."""
    record = Record.parse(read(RECORD_FILE))
    candidates = [Applied(record)] if record else []
    if receipt:
        candidates.insert(0, Applied(_record_of(receipt, stack, record), receipt))
    agree = not (receipt and record) or candidates[0].record is record
    if candidates and agree and not candidates[0].changed_files(read):
        return candidates[0]

    held: dict[str, str | None] = {}

    def count(blobs: Mapping[str, str | None]) -> int:
        held.update({path: blob_id(unix(read(path))) for path in blobs.keys() - held.keys()})
        return sum(held[path] == blob for path, blob in blobs.items())

    known_stacks: list[Series | Record] = [*stack.all_series(), *released_records()]
    for known in known_stacks:
        added = {p: blob for p, blob in known.patched_blobs.items() if not known.stock_blobs[p]}
        if 2 * count(added) > len(added):
            guess = known if isinstance(known, Record) else Record.of(known)
            candidates.append(Applied(guess, is_guessed=True))
    # A record is tracked, so it settles a tie. Otherwise the first wins.
    return max(
        candidates,
        key=lambda c: count(c.record.patched_blobs) + (c.record is record),
        default=None,
    )


def _record_of(receipt: Receipt, stack: Stack, in_tree: Record | None) -> Record:
    name = (receipt.release, receipt.stack)
    if in_tree and (in_tree.release, in_tree.stack) == name:
        return in_tree
    for record in released_records():
        if (record.release, record.stack) == name:
            return record
    if receipt.release in stack.releases:
        series = stack.series(receipt.release)
        if series.digest == receipt.stack:
            return Record.of(series)
    stock_blobs = {path: blob_id(content) for path, content in receipt.originals.items()}
    return Record(*name, receipt.patches, [], stock_blobs, receipt.patched_blobs, {})

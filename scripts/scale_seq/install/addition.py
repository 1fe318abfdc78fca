"""Work out what a set of files is with the stack, keeping everyone else's changes."""

from __future__ import annotations

from scale_seq.errors import ToolError, name_some
from scale_seq.install.merge import Conflict, has_blob, merge, unix
from scale_seq.install.record import RECORD_FILE, Record
from scale_seq.install.removal import Removal, as_applied
from scale_seq.install.stock import StockFiles
from scale_seq.stack.rehearsal import Files, rehearse, with_lf
from scale_seq.stack.series import Series


def plan_addition(series: Series, removal: Removal, stock: StockFiles, place: str) -> list[Files]:
    """The files that each patch leaves, on top of `removal`. `place` is for messages."""
    record = Record.of(series)
    start = {path: removal.read(path) for path in record.stock_blobs}
    added = [path for path, blob in record.stock_blobs.items() if blob is None]
    # A file of ours that an uninstall left behind is not in the way.
    if in_the_way := [
        p for p in added if start[p] is not None and not has_blob(start[p], record.patched_blobs[p])
    ]:
        raise ToolError(
            f"{place} already has its own {name_some(in_the_way)}, which the stack adds. No file "
            "was changed. Move that aside, then run this again."
        )
    start |= dict.fromkeys(added)

    bases = {path: _base(record, path, start[path], stock) for path in start.keys() - added}
    conflicts = {path for path, base in bases.items() if base is None}
    steps = [] if conflicts else rehearse(series, bases)
    for step in steps:
        for path in step.keys() & bases.keys():
            try:
                step[path] = merge(start[path], bases[path], step[path])
            except Conflict:
                conflicts.add(path)
    if conflicts:
        raise ToolError(
            f"{place} was edited at lines that the stack for sglang {series.version} changes "
            f"too: {name_some(conflicts)}. No file was changed. Move those edits aside, or merge "
            "the patches by hand with `git am -3`."
        )
    if steps:
        steps[-1] |= _carry_edits(removal, outcome(steps), stock, place)
        steps[-1][RECORD_FILE] = record.content
    return steps


def outcome(steps: list[Files]) -> Files:
    return {path: content for step in steps for path, content in step.items()}


def _base(record: Record, path: str, current: bytes | None, stock: StockFiles) -> bytes | None:
    """What to run the patches on: at best the stock file, where no hunk can mistake its place."""
    if current is None or has_blob(current, record.stock_blobs[path]):
        return unix(current)
    if (original := stock.at_hand(record, path)) is not None:
        return original
    if record.patch(path, with_lf(current)) is not None:
        return with_lf(current)
    return stock.download(record, path)


def _carry_edits(removal: Removal, new: Files, stock: StockFiles, place: str) -> Files:
    """Bring edits of the earlier stack's own files into the files that replace them."""
    applied, carried, conflicts = removal.applied, {}, list(removal.conflicts)
    for path in removal.edited_additions:
        current = removal.read_before(path)
        if applied is None or applied.is_guessed:
            conflicts.append(path)
        elif has_blob(new.get(path), applied.blobs[path]):
            carried[path] = current
        else:
            try:
                carried[path] = merge(current, as_applied(applied, path, stock), new.get(path))
            except Conflict:
                conflicts.append(path)
    if conflicts:
        raise edited_error(place, conflicts)
    return carried


def edited_error(place: str, paths: list[str]) -> ToolError:
    return ToolError(
        f"The stack's own lines were edited in {place}: {name_some(paths)}. No file was changed. "
        "Undo those edits, or run `scale-seq revert --force`, which saves a copy of each file."
    )

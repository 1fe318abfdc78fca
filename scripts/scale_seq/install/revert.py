"""Take the stack off a package."""

from __future__ import annotations

from functools import partial

from scale_seq import transaction
from scale_seq.errors import ToolError, name_some
from scale_seq.install.commits import Repository
from scale_seq.install.identify import patched_series, read_files, stock_series
from scale_seq.install.receipt import NO_RECEIPT, DamagedReceipt, Receipt, read_receipt
from scale_seq.install.target import Target
from scale_seq.stack.rehearsal import Files, outcome, rehearse
from scale_seq.stack.series import Stack


def revert(stack: Stack, target: Target, *, force: bool = False) -> str:
    """Restore the package, and say what was done."""
    with transaction.exclusive(target.package):
        transaction.recover(target.package)
        try:
            receipt = read_receipt(target)
        except DamagedReceipt:
            if not force:
                raise
            return _revert_by_patches(stack, target)
        if receipt:
            return _revert_by_receipt(target, receipt, force)
        if patched_series(stack, target) is None:
            return f"Nothing to revert: the stack is not applied to {target.package}."
        if not force:
            raise ToolError(
                f"{target.package} has the stack but no receipt, so something else applied it. "
                "Undo it the same way, or reverse the patches with `scale-seq revert --force`."
            )
        return _revert_by_patches(stack, target)


def files_to_restore(target: Target, receipt: Receipt, *, force: bool = False) -> Files:
    """What undoes the receipt's stack. Unless forced, refuse if that would lose an edit."""
    originals = receipt.originals
    if receipt.is_obsolete(target):  # Only the files that we added are still ours to remove.
        originals = {path: None for path, content in originals.items() if content is None}
    edited = [
        path
        for path in receipt.changed_files(target)
        if path in originals and target.read(path) not in (originals[path], None)
    ]
    if edited and not force:
        raise ToolError(
            f"Edited since the stack was applied to {target.package}: {name_some(edited)}. "
            "Copy out what you want to keep, then run `scale-seq revert --force`."
        )
    return dict(originals)


def _revert_by_receipt(target: Target, receipt: Receipt, force: bool) -> str:
    files = files_to_restore(target, receipt, force=force)
    drop_commits, note = None, ""
    if receipt.commits and target.git():
        repository = Repository(target)
        if repository.head == receipt.commits.tip:
            if not force:
                repository.require_nothing_staged(files)
            drop_commits = partial(repository.move_head, receipt.commits.base, files)
            note = " The stack's commits are off the branch."
        elif not receipt.is_obsolete(target):
            note = " The branch has moved on, so its commits stay: commit the restored files."
    transaction.write_all(target.package, files | NO_RECEIPT, drop_commits)
    return f"Removed stack {receipt.stack} from {target.package}.{note}"


def _revert_by_patches(stack: Stack, target: Target) -> str:
    files: Files = {}
    if series := patched_series(stack, target):
        patched = read_files(target, series, {})
        files = outcome(rehearse(series, patched, reverse=True), patched)
    else:  # Dropping the receipt is safe only if the package is stock already.
        series = stock_series(stack, target, {})
        files = {path: None for path, blob in series.stock_blobs.items() if blob is None}
    transaction.write_all(target.package, files | NO_RECEIPT)
    return f"Restored {target.package} to stock sglang {series.version}."

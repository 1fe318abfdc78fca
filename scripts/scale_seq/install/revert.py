"""Take the stack off a package."""

from __future__ import annotations

from scale_seq import transaction
from scale_seq.errors import ToolError, name_some
from scale_seq.git import blob_id
from scale_seq.install import change
from scale_seq.install.addition import edited_error
from scale_seq.install.applied import find_applied
from scale_seq.install.commits import commit_below_stack, removal_at_head
from scale_seq.install.identify import unknown_stack_error, unknown_stack_release
from scale_seq.install.receipt import NO_RECEIPT, DamagedReceipt, Receipt, read_receipt
from scale_seq.install.removal import Removal, plan_removal
from scale_seq.install.repository import Repository
from scale_seq.install.stock import StockFiles
from scale_seq.install.target import Target
from scale_seq.stack.rehearsal import Files
from scale_seq.stack.series import Stack

SAVED_FOLDER = ".scale-seq-saved"


def revert(stack: Stack, target: Target, *, force: bool = False) -> str:
    """Restore the package, and say what was done."""
    with transaction.exclusive(target.package):
        change.recover(target)
        try:
            return _revert(stack, target, read_receipt(target), force)
        except DamagedReceipt:
            if not force:
                raise
        if find_applied(stack, target.read, None):
            return _revert(stack, target, None, force)
        # Dropping the receipt is safe only if the package is stock already.
        if traces := [p for p in stack.touched_paths() if b"scale_seq" in (target.read(p) or b"")]:
            raise ToolError(
                f"Without its receipt, the stack in {name_some(traces)} cannot be taken off. "
                f"Restore or reinstall {target.package}, then run this again."
            )
        change.write(target, NO_RECEIPT, None)
        return f"Removed the damaged receipt. The stack is not applied to {target.package}."


def _revert(stack: Stack, target: Target, receipt: Receipt | None, force: bool) -> str:
    stock = StockFiles(stack, target)
    removal = plan_removal(find_applied(stack, target.read, receipt), target.read, stock)
    if removal.applied is None:
        if release := unknown_stack_release(target.read):
            raise unknown_stack_error(target, release)
        return f"Nothing to revert: the stack is not applied to {target.package}."
    if _is_by_hand(stack, removal) and not force:
        raise ToolError(
            f"{target.package} has the stack but no receipt, so something else applied it. "
            "Undo it the same way, or reverse the patches with `scale-seq revert --force`."
        )
    edited = removal.conflicts + removal.edited_additions
    if edited and not force:
        raise edited_error(str(target.package), edited)
    if stuck := [path for path in removal.conflicts if removal.files[path] == target.read(path)]:
        raise ToolError(
            f"The stack's lines in {name_some(stuck)} were edited, and there is no receipt or "
            f"wheel of sglang {removal.applied.record.release} to restore them from. No file was "
            "changed. Undo those edits, or let pip reach its index."
        )

    # The name holds the content's id, so a later copy cannot overwrite an earlier one.
    saved: Files = {
        f"{SAVED_FOLDER}/{path}.{blob_id(target.read(path)):.8}": target.read(path)
        for path in edited
    }
    move, note = _plan_branch(target, receipt, stock, force) if target.git() else (None, "")
    change.write(target, saved | removal.files | NO_RECEIPT, move)
    lines = [f"Removed stack {removal.applied.record.stack} from {target.package}.{note}"]
    lines += [f"Saved an edited file as {target.package / path}" for path in saved]
    return "\n".join(lines)


def _is_by_hand(stack: Stack, removal: Removal) -> bool:
    """Whether `git am` or the like applied it. An older stack may be a clone of our commits."""
    if not (removal.applied and removal.applied.is_guessed and removal.is_live):
        return False
    return any(series.digest == removal.applied.record.stack for series in stack.all_series())


def _plan_branch(
    target: Target, receipt: Receipt | None, stock: StockFiles, force: bool
) -> tuple[change.Move | None, str]:
    repository = Repository(target)
    removal = removal_at_head(repository, receipt, stock)
    base = commit_below_stack(repository, removal, receipt)
    if base and (receipt or not _is_by_hand(stock.stack, removal)):
        note = f" The stack's commits, up to {repository.head:.12}, are off the branch."
        return change.Move(repository, base, force), note
    if removal.is_live:
        return None, " The branch has it too, and its commits stay: commit the restored files."
    return None, ""

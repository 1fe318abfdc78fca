"""Put the stack onto a package."""

from __future__ import annotations

from scale_seq import transaction
from scale_seq.errors import ToolError
from scale_seq.git import blob_id
from scale_seq.install import change
from scale_seq.install.addition import edited_error, outcome, plan_addition
from scale_seq.install.applied import find_applied
from scale_seq.install.commits import plan_commits
from scale_seq.install.identify import identify
from scale_seq.install.receipt import Commits, Receipt, read_receipt
from scale_seq.install.removal import Removal, plan_removal
from scale_seq.install.repository import Repository
from scale_seq.install.stock import StockFiles
from scale_seq.install.target import Target
from scale_seq.stack.rehearsal import Files
from scale_seq.stack.series import Series, Stack


def apply(
    stack: Stack,
    target: Target,
    *,
    check: bool = False,
    commit: bool = False,
    release: str | None = None,
) -> str:
    """Apply or upgrade the stack, and say what was done. `check` changes no file."""
    with transaction.exclusive(target.package):
        if not check:
            change.recover(target)
        elif transaction.is_interrupted(target.package):
            raise ToolError(
                f"A change to {target.package} was interrupted. Run `scale-seq apply` or "
                "`scale-seq revert`; either undoes it first."
            )
        return _apply(stack, target, release, check, Repository(target) if commit else None)


def _apply(
    stack: Stack, target: Target, release: str | None, check: bool, repository: Repository | None
) -> str:
    receipt, stock = read_receipt(target), StockFiles(stack, target)
    removal = plan_removal(find_applied(stack, target.read, receipt), target.read, stock)
    if removal.conflicts:
        raise edited_error(str(target.package), removal.conflicts)
    earlier = removal.applied if removal.is_live else None
    earlier_release = earlier.record.release if earlier else None
    series = stack.series(identify(stack, target, removal.read, release, earlier_release))
    described = (
        f"stack {series.digest} ({len(series.patches)} patches) on sglang {series.version} "
        f"in {target.package}"
    )

    commits = plan_commits(repository, series, receipt, stock) if repository else None
    if earlier and earlier.record.stack != series.digest:
        described += f", in place of stack {earlier.record.stack}"
    elif earlier and removal.is_whole and not commits:
        return f"Already applied{', without a receipt' if earlier.is_guessed else ''}: {described}."
    if commits:
        described += ", one commit a patch"

    patched = outcome(plan_addition(series, removal, stock, str(target.package)))
    receipt = _receipt(series, removal, patched, commits or (receipt.commits if receipt else None))
    move = change.Move(repository, commits.tip) if repository and commits else None
    change.write(target, removal.files | patched | receipt.as_files(), move, check=check)
    return f"Would apply {described}." if check else f"Applied {described}."


def _receipt(series: Series, removal: Removal, patched: Files, commits: Commits | None) -> Receipt:
    # An edit that was carried into a file of ours is still the user's, and `revert` must see it.
    edited = {p: series.patched_blobs[p] for p in removal.edited_additions if p in patched}
    return Receipt(
        release=series.version,
        stack=series.digest,
        patches=[patch.name for patch in series.patches],
        originals={p: removal.read(p) if series.stock_blobs.get(p) else None for p in patched},
        patched_blobs={path: blob_id(content) for path, content in patched.items()} | edited,
        patched={p: content for p, content in patched.items() if content and p not in edited},
        commits=commits,
    )

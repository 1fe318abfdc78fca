"""Put the stack onto a package."""

from __future__ import annotations

from functools import partial

from scale_seq import transaction
from scale_seq.errors import ToolError
from scale_seq.git import blob_id
from scale_seq.install.commits import Repository
from scale_seq.install.identify import patched_series, read_files, stock_series
from scale_seq.install.receipt import Receipt, read_receipt
from scale_seq.install.revert import files_to_restore
from scale_seq.install.target import Target
from scale_seq.stack.rehearsal import outcome, rehearse
from scale_seq.stack.series import Series, Stack


def apply(stack: Stack, target: Target, *, check: bool = False, commit: bool = False) -> str:
    """Apply or upgrade the stack, and say what was done. `check` changes no file."""
    with transaction.exclusive(target.package):
        if not check:
            transaction.recover(target.package)
        elif transaction.is_interrupted(target.package):
            raise ToolError(
                f"A change to {target.package} was interrupted. Run `scale-seq apply` or "
                "`scale-seq revert`; either undoes it first."
            )
        earlier = read_receipt(target)
        if earlier is None and (series := patched_series(stack, target)):
            return f"Already applied, without a receipt: {_describe(series, target)}."
        return _apply(stack, target, earlier, check, Repository(target) if commit else None)


def _apply(
    stack: Stack,
    target: Target,
    earlier: Receipt | None,
    check: bool,
    repository: Repository | None,
) -> str:
    restored = files_to_restore(target, earlier) if earlier else {}
    series = stock_series(stack, target, restored)
    stock = {
        path: content if series.stock_blobs[path] else None
        for path, content in read_files(target, series, restored).items()
    }
    steps = rehearse(series, stock)
    patched = outcome(steps, stock)

    commits = earlier.commits if earlier else None
    move_head = None
    if repository:
        commits = repository.plan(series, steps, commits)
        if commits and commits.tip != repository.head:
            move_head = partial(repository.move_head, commits.tip, restored | patched)

    receipt = Receipt(
        release=series.version,
        stack=series.digest,
        patches=[patch.name for patch in series.patches],
        originals=stock,
        patched_blobs={path: blob_id(content) for path, content in patched.items()},
        commits=commits,
    )
    described = _describe(series, target)
    if receipt == earlier and not receipt.changed_files(target) and not move_head:
        return f"Already applied: {described}."
    if earlier and earlier.stack != receipt.stack:
        described += f", in place of stack {earlier.stack}"
    if repository:
        described += ", one commit a patch"
    files = restored | patched | receipt.as_files()
    if check:
        transaction.require_writable(target.package, files)
        return f"Would apply {described}."
    transaction.write_all(target.package, files, move_head)
    return f"Applied {described}."


def _describe(series: Series, target: Target) -> str:
    return (
        f"stack {series.digest} ({len(series.patches)} patches) on sglang {series.version} "
        f"in {target.package}"
    )

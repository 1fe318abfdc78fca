"""The stack as commits on the user's branch: one a patch."""

from __future__ import annotations

from email.utils import parseaddr, parsedate_to_datetime

from scale_seq.git import TOOL_EMAIL, TOOL_NAME
from scale_seq.install.addition import plan_addition
from scale_seq.install.applied import find_applied
from scale_seq.install.receipt import Commits, Receipt
from scale_seq.install.removal import Removal, plan_removal
from scale_seq.install.repository import Draft, Repository
from scale_seq.install.stock import StockFiles
from scale_seq.stack.patch import Patch
from scale_seq.stack.series import Series


def removal_at_head(repository: Repository, receipt: Receipt | None, stock: StockFiles) -> Removal:
    """The branch need not hold the same stack, or the same edits, as the work tree."""
    paths = stock.stack.touched_paths() | set(receipt.originals if receipt else ())
    read = repository.reader(repository.head, paths)
    return plan_removal(find_applied(stock.stack, read, receipt), read, stock)


def commit_below_stack(
    repository: Repository, removal: Removal, receipt: Receipt | None
) -> str | None:
    """The commit under the stack's, if those are the branch's last and hold nothing else."""
    if receipt and receipt.commits and receipt.commits.tip == repository.head:
        return receipt.commits.base
    subjects = removal.applied.record.subjects if removal.applied else []
    if not subjects or removal.conflicts or removal.edited_additions:
        return None
    git, count = repository.git, len(subjects)
    found = git.lines("rev-list", "--first-parent", f"-{count}", "--format=%s", repository.head)
    base = git.attempt("rev-parse", "--verify", f"{repository.head}~{count}")
    if base is None or found[1::2] != subjects[::-1]:
        return None
    paths = removal.files.keys() | repository.changed_paths(base, repository.head)
    return base if repository.files(base, paths) == removal.files else None


def plan_commits(
    repository: Repository, series: Series, receipt: Receipt | None, stock: StockFiles
) -> Commits | None:
    """Write the commits, on no branch yet. None if the branch has this stack already."""
    removal = removal_at_head(repository, receipt, stock)
    earlier = removal.applied.record.stack if removal.applied else None
    if removal.is_whole and earlier == series.digest:
        return None
    base = commit_below_stack(repository, removal, receipt)
    if base:
        removal = Removal(repository.reader(base, series.stock_blobs))
    steps = plan_addition(series, removal, stock, f"The branch of {repository.target.package}")
    if any(removal.read_before(path) != content for path, content in removal.files.items()):
        message = f"Remove scale-seq's stack {earlier}\n\nThe next commits add its successor.\n"
        base = repository.write(repository.head, [Draft(message, removal.files)])
    base = base or repository.head
    drafts = [
        Draft(f"{patch.field('Subject')}\n\n{patch.body}\n", files, _author(patch))
        for patch, files in zip(series.patches, steps, strict=True)
    ]
    return Commits(base, repository.write(base, drafts))


def _author(patch: Patch) -> str | None:
    name, address = parseaddr(patch.field("From"))
    try:
        date = parsedate_to_datetime(patch.field("Date"))
    except ValueError:
        return None
    zone = date.strftime("%z") or "+0000"
    return f"{name or TOOL_NAME} <{address or TOOL_EMAIL}> {int(date.timestamp())} {zone}"

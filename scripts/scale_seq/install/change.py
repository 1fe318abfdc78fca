"""Change a package's files and its branch together, all or nothing."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass

from scale_seq import transaction
from scale_seq.install.receipt import DamagedReceipt, read_receipt
from scale_seq.install.repository import Repository
from scale_seq.install.target import Target
from scale_seq.stack.rehearsal import Files


@dataclass(frozen=True)
class Move:
    """The branch is to point at `commit`."""

    repository: Repository
    commit: str
    force: bool = False


def write(target: Target, files: Files, move: Move | None, *, check: bool = False) -> None:
    """Call this under `transaction.exclusive`. `check` does everything but write."""
    finish = move.repository.plan_move(move.commit, force=move.force) if move else None
    if check:
        transaction.require_writable(target.package, files)
    else:
        note = [move.repository.head, move.commit] if move else []
        transaction.write_all(target.package, files, finish, note)


def recover(target: Target) -> None:
    """Undo a change that was killed. Call this under `transaction.exclusive`."""
    note, commits = transaction.read_note(target.package), None
    if note and target.git():
        Repository(target).undo_move(*note)
    elif note is None and transaction.is_interrupted(target.package):
        # scale-seq 0.1.0 kept the branch out of its journal, but the receipt that it wrote tells.
        with suppress(DamagedReceipt):
            commits = receipt.commits if (receipt := read_receipt(target)) else None
    transaction.recover(target.package)
    if commits and read_receipt(target) is None and target.git():
        Repository(target).undo_move(commits.base, commits.tip)

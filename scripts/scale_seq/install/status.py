"""What a package holds now: its release, the stack on it, and later edits."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from enum import Enum
from typing import Any

from scale_seq import transaction
from scale_seq.install.applied import find_applied
from scale_seq.install.identify import identify, unknown_stack_release
from scale_seq.install.receipt import read_receipt
from scale_seq.install.removal import plan_removal
from scale_seq.install.stock import StockFiles
from scale_seq.install.target import Target
from scale_seq.stack.footprint import measure
from scale_seq.stack.series import Stack

_JSON_FORMAT = 1


class State(str, Enum):
    STOCK = "stock"
    APPLIED = "applied"
    NO_RECEIPT = "applied-without-receipt"
    OUTDATED = "outdated"
    INTERRUPTED = "interrupted"


_STATE_WORDS = {
    State.STOCK: "not applied. Run `scale-seq apply`.",
    State.APPLIED: "{stack}, applied",
    State.NO_RECEIPT: "{stack}, applied by something else (there is no receipt)",
    State.OUTDATED: "{stack}, not the one that this scale-seq carries. Run `scale-seq apply`.",
    State.INTERRUPTED: "half changed. Run `scale-seq apply` or `scale-seq revert`.",
}


@dataclass(frozen=True)
class Status:
    target: str
    release: str | None
    state: State
    stack: str | None = None
    patches: list[str] = field(default_factory=list)
    edited: list[str] = field(default_factory=list)

    @property
    def stack_in_words(self) -> str:
        name = f"{self.stack} ({len(self.patches)} patches)" if self.stack else "unknown"
        return _STATE_WORDS[self.state].format(stack=name)


def read_status(stack: Stack, target: Target, release: str | None = None) -> Status:
    with transaction.shared(target.package):
        if transaction.is_interrupted(target.package):
            return Status(str(target.package), target.claimed_version(), State.INTERRUPTED)
        return _read_status(stack, target, release)


def _read_status(stack: Stack, target: Target, asked: str | None) -> Status:
    folder, stock = str(target.package), StockFiles(stack, target, may_download=False)
    applied = find_applied(stack, target.read, read_receipt(target))
    removal = plan_removal(applied, target.read, stock)
    if release := unknown_stack_release(removal.read):
        return Status(folder, release, State.OUTDATED)
    if applied is None or not removal.is_live:
        return Status(folder, identify(stack, target, removal.read, asked), State.STOCK)

    record, release, state = applied.record, applied.record.release, State.OUTDATED
    if release in stack.releases:  # A fork may have merged a later release since.
        release = identify(stack, target, removal.read, asked, release)
        if stack.series(release).digest == record.stack:
            if not applied.is_guessed:
                state = State.APPLIED
            elif removal.is_whole:
                state = State.NO_RECEIPT
    edited = sorted(applied.changed_files(target.read))
    return Status(folder, release, state, record.stack, record.patches, edited)


def as_text(stack: Stack, status: Status | None) -> str:
    """Without a status, the size of each series."""
    if status is None:
        rows = [("series", f"{s.version}: {measure(s)}") for s in stack.all_series()]
    else:
        rows = [("sglang", f"{status.release or 'unknown'} in {status.target}")]
        rows += [("stack", status.stack_in_words)]
        rows += [("edited", path) for path in status.edited]
    return "\n".join(f"{label:<7} {text}" for label, text in rows)


def as_json(stack: Stack, status: Status | None) -> dict[str, Any]:
    figures = {s.version: {"stack": s.digest, **asdict(measure(s))} for s in stack.all_series()}
    return {"format": _JSON_FORMAT, **(asdict(status) if status else {}), "series": figures}

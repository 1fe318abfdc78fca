"""What a package holds now: its release, the stack on it, and later edits."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from enum import Enum
from typing import Any

from scale_seq import transaction
from scale_seq.install.identify import patched_series, stock_series
from scale_seq.install.receipt import read_receipt
from scale_seq.install.revert import files_to_restore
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
        return _STATE_WORDS[self.state].format(stack=f"{self.stack} ({len(self.patches)} patches)")


def read_status(stack: Stack, target: Target) -> Status:
    folder = str(target.package)
    if transaction.is_interrupted(target.package):
        return Status(folder, target.claimed_version(), State.INTERRUPTED)
    receipt = read_receipt(target)
    if receipt and not receipt.is_obsolete(target):
        is_supported = receipt.release in stack.releases
        is_current = is_supported and stack.series(receipt.release).digest == receipt.stack
        state = State.APPLIED if is_current else State.OUTDATED
        edited = sorted(receipt.changed_files(target))
        return Status(folder, receipt.release, state, receipt.stack, receipt.patches, edited)
    if series := patched_series(stack, target):
        names = [patch.name for patch in series.patches]
        return Status(folder, series.version, State.NO_RECEIPT, series.digest, names)
    leftovers = files_to_restore(target, receipt, force=True) if receipt else {}
    return Status(folder, stock_series(stack, target, leftovers).version, State.STOCK)


def as_text(stack: Stack, status: Status | None) -> str:
    rows = []
    if status:
        rows += [("sglang", f"{status.release or 'unknown'} in {status.target}")]
        rows += [("stack", status.stack_in_words)]
        rows += [("edited", path) for path in status.edited]
    rows += [("series", f"{s.version}: {measure(s)}") for s in stack.all_series()]
    return "\n".join(f"{label:<7} {text}" for label, text in rows)


def as_json(stack: Stack, status: Status | None) -> dict[str, Any]:
    figures = {}
    for series in stack.all_series():
        footprint = measure(series)
        figures[series.version] = {
            "stack": series.digest,
            "common_share": round(footprint.common_share, 4),
            **asdict(footprint),
        }
    return {"format": _JSON_FORMAT, **(asdict(status) if status else {}), "series": figures}

"""What a rebase, or a later check of its checkout, has found."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from scale_seq.rebase.drift import Finding
from scale_seq.rebase.hooks import HookFinding


class Verdict(Enum):
    CLEAN = "clean"  # The patch applies as it is.
    MERGED = "merged"  # It needed a three-way merge, which succeeded.
    CONFLICT = "conflict"


@dataclass(frozen=True)
class PatchResult:
    name: str
    verdict: Verdict
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Check:
    """How our new files and the hook table fit a release."""

    old_version: str
    new_version: str
    findings: list[Finding]
    hooks: list[HookFinding]

    @property
    def names_to_adapt(self) -> list[Finding]:
        return [finding for finding in self.findings if not finding.calls_still_fit]

    @property
    def needs_review(self) -> bool:
        return bool(self.names_to_adapt or self.hooks)

    @property
    def stops_the_start(self) -> bool:
        """The rest compares two releases, so no edit of ours need make it go away."""
        return any(f.breaks_import for f in self.findings) or any(
            hook.stops_the_start for hook in self.hooks
        )


@dataclass(frozen=True)
class RebaseReport:
    check: Check
    folder: Path | None  # None if no checkout was kept.
    patches: list[PatchResult]
    requirements: list[str]  # How the wheel's own differ, in words.
    later_patches: list[str]  # Those that only a later release has, and that would apply.
    fork: Path | None = None

    @property
    def has_conflicts(self) -> bool:
        return any(result.verdict is Verdict.CONFLICT for result in self.patches)

    @property
    def needs_work(self) -> bool:
        return self.has_conflicts or self.check.needs_review

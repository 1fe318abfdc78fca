"""How much of upstream a series changes."""

from __future__ import annotations

from dataclasses import dataclass

from scale_seq.stack.patch import FIXES
from scale_seq.stack.series import Series

MAX_HOOK_HUNKS = 12


@dataclass(frozen=True)
class Footprint:
    num_hook_hunks: int  # Hunks in upstream's files, other than those of fixes/.
    num_fix_hunks: int

    def __str__(self) -> str:
        return (
            f"hunks in upstream's files: {self.num_hook_hunks} from hooks/ (at most "
            f"{MAX_HOOK_HUNKS}), {self.num_fix_hunks} from fixes/"
        )


def measure(series: Series) -> Footprint:
    hunks = [
        (patch.folder, change.num_hunks)
        for patch in series.patches
        for change in patch.changes
        if change.path in series.upstream_paths
    ]
    return Footprint(
        num_hook_hunks=sum(count for folder, count in hunks if folder != FIXES),
        num_fix_hunks=sum(count for folder, count in hunks if folder == FIXES),
    )

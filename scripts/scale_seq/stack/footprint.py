"""How much of upstream a series changes, and how much of it every release shares."""

from __future__ import annotations

from dataclasses import dataclass

from scale_seq.stack.patch import FIXES
from scale_seq.stack.series import Series

MAX_HOOK_HUNKS = 10
CPU_IMPORT_PATCH = "cpu-imports.patch"


@dataclass(frozen=True)
class Footprint:
    num_added_lines: int  # Every `+` line of the series.
    num_common_lines: int  # Those of them in core/.
    # `+` and `-` lines in upstream's files, so an edited line counts twice. The CPU import patch
    # is left out: it has nothing to do with the model.
    num_upstream_lines: int
    num_hook_hunks: int  # Hunks in upstream's files, other than those of fixes/.
    num_fix_hunks: int

    @property
    def common_share(self) -> float:
        return self.num_common_lines / self.num_added_lines if self.num_added_lines else 1.0

    def __str__(self) -> str:
        return (
            f"hunks in upstream's files: {self.num_hook_hunks} from hooks/ (at most "
            f"{MAX_HOOK_HUNKS}), {self.num_fix_hunks} from fixes/; "
            f"{self.common_share:.1%} of {self.num_added_lines} added lines are in core/"
        )


def measure(series: Series) -> Footprint:
    changes = [(p, change) for p in series.patches if not p.is_generated for change in p.changes]
    upstream = [(p, change) for p, change in changes if change.path in series.upstream_paths]
    cpu_imports = f"/{CPU_IMPORT_PATCH.removesuffix('.patch')}"  # With its variants.
    return Footprint(
        num_added_lines=sum(change.num_added_lines for _, change in changes),
        num_common_lines=sum(change.num_added_lines for patch, change in changes if patch.is_core),
        num_upstream_lines=sum(
            change.num_added_lines + change.num_removed_lines
            for patch, change in upstream
            if cpu_imports not in patch.name
        ),
        num_hook_hunks=sum(change.num_hunks for patch, change in upstream if patch.folder != FIXES),
        num_fix_hunks=sum(change.num_hunks for patch, change in upstream if patch.folder == FIXES),
    )

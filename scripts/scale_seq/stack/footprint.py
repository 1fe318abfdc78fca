"""How much of a series is shared between releases, and how much of upstream it changes."""

from __future__ import annotations

from dataclasses import dataclass

from scale_seq.stack.series import Series

CPU_IMPORT_PATCH = "cpu-imports.patch"


@dataclass(frozen=True)
class Footprint:
    num_added_lines: int  # Every `+` line of the series.
    num_common_lines: int  # Those of them in patches/common.
    # `+` and `-` lines in upstream's files, so an edited line counts twice. The CPU import patch
    # is left out: it has nothing to do with the model.
    num_upstream_lines: int

    @property
    def common_share(self) -> float:
        return self.num_common_lines / self.num_added_lines if self.num_added_lines else 1.0

    def __str__(self) -> str:
        return (
            f"{self.common_share:.1%} of {self.num_added_lines} added lines are in common/; "
            f"{self.num_upstream_lines} lines added or removed in upstream's files, "
            f"not counting {CPU_IMPORT_PATCH}"
        )


def measure(series: Series) -> Footprint:
    changes = [(patch, change) for patch in series.patches for change in patch.changes]
    return Footprint(
        num_added_lines=sum(change.num_added_lines for _, change in changes),
        num_common_lines=sum(change.num_added_lines for patch, change in changes if patch.is_core),
        num_upstream_lines=sum(
            change.num_added_lines + change.num_removed_lines
            for patch, change in changes
            if series.stock_blobs[change.path] and not patch.name.endswith(f"/{CPU_IMPORT_PATCH}")
        ),
    )

"""What the tensor-parallel ranks tell each other."""

from __future__ import annotations

from typing import Any

from sglang.srt.distributed.parallel_state import get_tp_group


def from_each_rank(value: Any) -> list[Any]:
    """Every rank must call it."""
    group = get_tp_group()
    return list(group.all_gather_object(value)) if group.world_size > 1 else [value]

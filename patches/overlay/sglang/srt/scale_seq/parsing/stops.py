"""A stream holds back text that a `stop_regex` may yet trim, as it does for a stop string."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from sglang.srt.scale_seq.parsing.chunks import without_open_marker


def may_be_trimmed(proceed: Callable[[], bool], req: Any) -> bool:
    """sglang trims a reply where it finds the pattern's own text."""
    if not (patterns := req.sampling_params.stop_regex_strs):
        return proceed()
    tail = req.tail_str()
    return proceed() or without_open_marker(tail, patterns) != tail

"""A stop string is found however it is cut into tokens, and a stream holds back its start."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from sglang.srt.scale_seq.parsing.chunks import without_open_marker


def holds_back(proceed: Callable[[], bool], req: Any) -> bool:
    """A token may end inside a character. sglang trims at a pattern's own text, too."""
    if not req.output_ids:  # retracted in its prefill: a first part would lack the prompt's scores
        return True
    stops = [*req.sampling_params.stop_strs, *req.sampling_params.stop_regex_strs]
    if not stops:
        return proceed()
    tail = req.tail_str().rstrip("\N{REPLACEMENT CHARACTER}")
    return without_open_marker(tail, stops) != tail or any(stop in tail for stop in stops if stop)


def widen_search(sampling: Any) -> None:
    """A model may spell a stop string in more tokens than the tokenizer would: one a byte."""
    lengths = (len(stop.encode(errors="replace")) for stop in sampling.stop_strs or ())
    sampling.stop_str_max_len = max(lengths, default=0)

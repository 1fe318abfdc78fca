"""`logprob_start_len` in a streaming session, which sglang resets just before it would use it.

`arrival.py` has dropped any KV of the session that lies beyond the start.
"""

from __future__ import annotations

from typing import Any


def hide_start(req: Any) -> None:
    if req.session is not None and req.session.streaming:
        req.scale_seq_score_from, req.logprob_start_len = req.logprob_start_len, -1


def restore_start(req: Any) -> None:
    if (start := vars(req).pop("scale_seq_score_from", None)) is not None:
        req.logprob_start_len = start

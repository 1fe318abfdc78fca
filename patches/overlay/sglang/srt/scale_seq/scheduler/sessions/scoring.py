"""`logprob_start_len` in a streaming session, which sglang resets just before it would use it.

`arrival.py` has dropped any KV of the session that lies beyond the start.
"""

from __future__ import annotations

from typing import Any

from sglang.srt.scale_seq.state import RequestState, state_of


def hide_start(req: Any) -> None:
    if req.session is not None and req.session.streaming:
        state_of(req, RequestState).score_from, req.logprob_start_len = req.logprob_start_len, -1


def restore_start(req: Any) -> None:
    state = state_of(req, RequestState)
    if state.score_from is not None:
        req.logprob_start_len, state.score_from = state.score_from, None

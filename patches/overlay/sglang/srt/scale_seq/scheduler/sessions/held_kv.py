"""When a streaming session gives up its KV. Its history stays, and its next turn recomputes it."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any

from sglang.srt.runtime_context import get_spec
from sglang.srt.scale_seq.compat.scheduler import (
    forget_borrowed_kv,
    kv_of_session,
    sessions_with_kv,
)

if TYPE_CHECKING:
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.session.streaming_session import StreamingSession

# How long after its last turn a session may keep a request waiting.
_GRACE_SECONDS = 10


def release_retracted(keeper: StreamingSession, req: Any) -> None:
    """sglang leaves a retracted turn's slots with its session, which frees none."""
    if req.session is not None and req.session.streaming and not req.finished():
        keeper.release_session(req.session.session_id)


def leave_out_last_token(keeper: StreamingSession, req: Any) -> None:
    """Under speculation it has a slot, but KV only if a chain happened to go on past it."""
    slot = req.session is not None and keeper.slots.get(req.session.session_id)
    if slot and req.finished() and req.output_ids and get_spec().speculative_algorithm:
        kv, computed = kv_of_session(slot), len(req.origin_input_ids) + len(req.output_ids) - 1
        kv.kv_committed_len = min(kv.kv_committed_len, computed)


def end_stall(scheduler: Scheduler) -> None:
    """Nothing runs. If requests wait all the same, free one session's slots."""
    waits = scheduler.waiting_queue or scheduler.chunked_req is not None  # for the window pool
    if not waits or not (holders := sessions_with_kv(scheduler)):
        return
    # Admission counts a turn's last page twice, and two turns may each wait for the other's slots.
    for req in reversed(scheduler.waiting_queue):
        if req.session is not None and req.session.streaming and req.session.session_id in holders:
            forget_borrowed_kv(req)
            scheduler.tree_cache.release_session(req.session.session_id)
            return
    sessions = map(scheduler.session_controller.get, holders)
    idle = [session for session in sessions if not session._inflight]
    if not idle:
        return
    oldest = min(idle, key=lambda session: session.last_active_time)
    # Several ranks must act in the same pass, which their clocks would not ensure.
    is_alone = scheduler.server_args.tp_size * scheduler.server_args.pp_size == 1
    if not is_alone or time.monotonic() - oldest.last_active_time > _GRACE_SECONDS:
        scheduler.tree_cache.release_session(oldest.session_id)

"""A pause with mode `retract` puts the requests back in the queue, where they hold no KV.

The server then counts as idle: it may be flushed, updated and released, and the requests go on
from their tokens.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from sglang.srt.scale_seq.compat import scheduler as compat
from sglang.srt.scale_seq.state import TokenizerState, state_of
from sglang.srt.scale_seq.storage.host_cache import finish_loads

if TYPE_CHECKING:
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.managers.tokenizer_manager import TokenizerManager


def note_mode(manager: TokenizerManager, message: Any) -> None:
    state = state_of(manager, TokenizerState)
    state.has_retracted = message.mode == "retract" or (manager.is_pause and state.has_retracted)


def holds_requests_in_place(manager: TokenizerManager) -> bool:
    is_in_place = manager.is_pause and not state_of(manager, TokenizerState).has_retracted
    return bool(is_in_place and manager.model_update_lock._readers)


def has_paused_kv(scheduler: Scheduler) -> bool:
    """Whether a pause holds requests that have begun, which no wait would end."""
    batches = (scheduler.running_batch, scheduler.last_batch)
    has_begun = scheduler.chunked_req or any(batch and not batch.is_empty() for batch in batches)
    return compat.is_paused(scheduler) and bool(has_begun)


def is_idle(proceed: Callable[[], bool], scheduler: Scheduler, for_health_check: bool) -> bool:
    if for_health_check or not compat.is_paused(scheduler) or has_paused_kv(scheduler):
        return proceed()
    _settle(scheduler)
    grammars = scheduler.grammar_manager
    held = scheduler.waiting_queue, grammars.grammar_queue
    scheduler.waiting_queue, grammars.grammar_queue = [], []
    try:
        return proceed()
    finally:
        scheduler.waiting_queue, grammars.grammar_queue = held


def _settle(scheduler: Scheduler) -> None:
    """A paused scheduler does not look after the host cache's copies, or a queued turn's KV."""
    finish_loads(scheduler)
    if scheduler.enable_hierarchical_cache:
        scheduler.tree_cache.check_hicache_events()
    for req in scheduler.waiting_queue:
        if scheduler.enable_hicache_storage:
            compat.poll_prefetch(scheduler, req)
        if req.session is not None and req.session.streaming:
            compat.forget_borrowed_kv(req)


def let_stages_finish(proceed: Callable[[], None], scheduler: Scheduler, message: Any) -> None:
    """Before 1.0.1 a pipeline cannot pause. Its requests go on, and an update waits for them."""
    if scheduler.server_args.pp_size == 1 or message.mode != "retract":
        proceed()

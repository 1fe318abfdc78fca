"""The scheduler's state, where releases keep it in different ways."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sglang.srt.runtime_context import get_parallel
from sglang.srt.scale_seq.compat.releases import within

if TYPE_CHECKING:
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.session.session_controller import Session

# Whether a session's turns are nodes of a tree, which `replace` prunes, or bare requests.
HAS_TURN_TREE = within("<1.0.1")


def is_paused(scheduler: Scheduler) -> bool:
    return bool(scheduler._engine_paused if within("<1.0.1") else scheduler.pause_state.paused)


def prefix_tokens(req: Any) -> int:
    """Those whose KV a request has in the pool already."""
    return len(req.prefix_indices) if within("<0.5.22") else int(req.prefix_len)


def table_row(req: Any) -> int:
    """A running request's, in the table of slots."""
    return int((req if within("<0.5.19") else req.kv).req_pool_idx)


def count_decoded(req: Any) -> None:
    """One more slot. Before 0.5.19 sglang commits it later."""
    req.kv.kv_allocated_len += 1
    if within(">=0.5.19"):
        req.kv.kv_committed_len += 1


def aborted() -> Any:
    """The finish reason of a request that its client gave up."""
    module = "schedule_batch" if within("<1.0.1") else "req_types"
    return import_module(f"sglang.srt.managers.{module}").FINISH_ABORT()


def turn_entries(session: Session) -> dict[str, Any]:
    """By rid. A streaming session has only its last finished turn."""
    entries: dict[str, Any] = session.req_nodes if HAS_TURN_TREE else session.turns
    return entries


def find_turn(session: Session, rid: str | None) -> Any:
    """The request, or None."""
    entry = turn_entries(session).get(rid) if rid is not None else None
    return entry.req if entry and HAS_TURN_TREE else entry


def sessions_with_kv(scheduler: Scheduler) -> list[str]:
    """The cache either wraps another to keep sessions' KV, or has a part that does."""
    keeper = getattr(scheduler.tree_cache, "session", scheduler.tree_cache)
    return list(getattr(keeper, "slots", ()))


def forget_borrowed_kv(req: Any) -> None:
    """A queued turn points at its session's KV from its first try at admission."""
    if within("<0.5.19"):
        req.req_pool_idx, req.kv, req.kv_committed_len = None, None, 0
    else:
        req.detach_kv()


def poll_prefetch(scheduler: Scheduler, req: Any) -> None:
    """Ends the request's read of stored pages, if it can be ended."""
    key = req.rid if within("<0.5.20") else req.cache_request_handle
    scheduler.tree_cache.check_prefetch_progress(key)


def replica_of(runner: Any) -> int:
    return int((runner.ps if within("<0.5.21") else get_parallel()).dp_rank or 0)


def kv_of_session(slot: Any) -> Any:
    """What has the `kv_committed_len` of a streaming session's slot."""
    return slot if within("<0.5.19") else slot.kv


def cache_controller(scheduler: Scheduler) -> Any:
    """Of the host cache. The streaming sessions' wrapper hides it on 0.5.18."""
    return getattr(scheduler.tree_cache, "inner", scheduler.tree_cache).cache_controller

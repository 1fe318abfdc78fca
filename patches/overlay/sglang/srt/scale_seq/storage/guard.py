"""Ties stored pages to the weights and the adapter that computed them."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from sglang.srt.scale_seq.compat.scheduler import cache_controller, sessions_with_kv
from sglang.srt.scale_seq.state import SchedulerState, state_of
from sglang.srt.scale_seq.storage import identity
from sglang.srt.scale_seq.storage.files import FORMAT

if TYPE_CHECKING:
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.model_executor.model_runner import ModelRunner

logger = logging.getLogger(__name__)


class Guard:
    """For the time from one flush of the caches to the next.

    After an update the caches hold KV of the old weights, and new pages would be computed on top
    of it. So the first update ends the guard's trust, and only the next flush brings another.
    """

    def __init__(self, runner: ModelRunner) -> None:
        self._runner, self._weights = runner, runner.scale_seq_state
        self._num_changes = self._weights.num_changes
        self._digest: str | None = None

    @property
    def is_current(self) -> bool:
        return bool(self._num_changes == self._weights.num_changes)

    def model_digest(self) -> str | None:
        return self._digest if self.is_current else None

    def read_weights(self) -> None:
        """Not at each flush, since a trainer may flush after each of many buckets."""
        if self._digest is None and self.is_current and not self._weights.is_released:
            start = time.monotonic()
            self._digest = identity.of_model(self._runner)
            logger.info(
                "Hidden Decoding: stored pages are in format %s, for the model %s (%.1f s).",
                *(FORMAT, self._digest, time.monotonic() - start),
            )


def begin(scheduler: Scheduler) -> None:
    """The caches are empty. A guard that has seen no update still holds."""
    state = state_of(scheduler, SchedulerState)
    guard = state.page_guard
    if _files(scheduler) is not None and not (guard and guard.is_current):
        guard = state.page_guard = Guard(scheduler.tp_worker.model_runner)
        _files(scheduler).model_digest = guard.model_digest


def begin_if_flushed(proceed: Callable[[], bool], scheduler: Scheduler) -> bool:
    if is_flushed := proceed():
        begin(scheduler)
    return is_flushed


def admit(proceed: Callable[[], Any], scheduler: Scheduler, request: Any) -> Any:
    """Every rank gets here for the same requests, in the same order."""
    if _files(scheduler) is None:
        return proceed()
    state_of(scheduler, SchedulerState).page_guard.read_weights()
    lora_id = request.lora_id
    if lora_id is not None and request.extra_key.endswith(lora_id):
        # An id stands for a name and a path, where another adapter may lie after a restart.
        digest = _adapter_digest(scheduler, lora_id)
        request.extra_key = request.extra_key.removesuffix(lora_id) + digest
    # Such a turn goes on from its session's slots, which sglang would take for a node of the tree.
    has_kv = request.session and request.session.session_id in sessions_with_kv(scheduler)
    return None if has_kv else proceed()


def _adapter_digest(scheduler: Scheduler, lora_id: str) -> str:
    adapter = scheduler.tp_worker.model_runner.lora_manager.adapter(lora_id)
    if adapter is None:  # it was unloaded after the request's client had left
        return "unloaded"
    known = state_of(scheduler, SchedulerState).adapter_digests
    if lora_id not in known:
        known[lora_id] = identity.of_adapter(adapter)
    return known[lora_id]


def _files(scheduler: Scheduler) -> Any:
    """None too once a client has detached the backend."""
    if not scheduler.enable_hicache_storage:
        return None
    return cache_controller(scheduler).storage_backend

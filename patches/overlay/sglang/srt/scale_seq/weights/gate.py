"""Nothing is answered from memory that is released, or from weights that are not whole.

A request is refused and not kept waiting: it would hold the lock that the next update needs.
"""

from __future__ import annotations

from collections.abc import Callable
from http import HTTPStatus
from typing import TYPE_CHECKING, Any

from sglang.srt.managers.io_struct import AbortReq, GetWeightsByNameReqOutput
from sglang.srt.managers.schedule_batch import NextBatchPlan
from sglang.srt.scale_seq.compat.scheduler import is_paused
from sglang.srt.scale_seq.weights.state import weights_of

if TYPE_CHECKING:
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.managers.scheduler_components.weight_updater import (
        SchedulerWeightUpdaterManager,
    )


def admit(proceed: Callable[[], None], scheduler: Scheduler, request: Any) -> None:
    state = weights_of(scheduler.tp_worker.model_runner)
    if state is None or is_paused(scheduler):  # see `hold_queue`
        return proceed()
    gap = state.admit_request()
    if released := scheduler.weight_updater.offload_tags:
        tags = ", ".join(sorted(released))
        problem = f"the memory of {tags} is released; call resume_memory_occupation."
    elif gap:
        problem = gap
    else:
        return proceed()
    reason = {
        "type": "abort",
        "status_code": HTTPStatus.SERVICE_UNAVAILABLE,
        "message": f"Hidden Decoding: {problem}",
    }
    refusal = AbortReq(rid=request.rid, finished_reason=reason)
    scheduler.ipc_channels.send_to_tokenizer.send_output(refusal, request)


def hold_queue(proceed: Callable[[], Any], scheduler: Scheduler, running: Any) -> Any:
    """Those that a pause kept wait for the memory, and are aborted if weights are missing."""
    state = scheduler.tp_worker.model_runner.scale_seq_state
    if not scheduler.waiting_queue or not (scheduler.weight_updater.offload_tags or state.gap()):
        return proceed()
    if state.missing and not state.is_released:
        for req in list(scheduler.waiting_queue):
            scheduler.abort_request(AbortReq(rid=req.rid))
    return NextBatchPlan(batch_to_run=None, running_batch=running)


def hold_nothing(scheduler: Scheduler) -> None:
    scheduler.kv_release_gate = None


def read_if_held(
    proceed: Callable[[], Any], manager: SchedulerWeightUpdaterManager, request: Any
) -> Any:
    state = weights_of(manager.tp_worker.model_runner)
    if state and (state.is_released or request.name in state.missing):
        return GetWeightsByNameReqOutput(parameter=None)
    return proceed()

"""One decode step after each prefill that a streamed reply has waited for."""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import TYPE_CHECKING, Any

from sglang.srt.distributed.parallel_state import get_pp_group
from sglang.srt.managers.schedule_batch import NextBatchPlan
from sglang.srt.scale_seq import switches
from sglang.srt.scale_seq.compat.scheduler import prefix_tokens

if TYPE_CHECKING:
    from sglang.srt.managers.schedule_batch import ScheduleBatch
    from sglang.srt.managers.scheduler import Scheduler


def is_prefill(batch: ScheduleBatch | None) -> bool:
    """One in which no request decodes."""
    if batch is None:
        return False
    return bool(batch.forward_mode.is_extend() and not batch.forward_mode.is_mixed())


def interleaves(running: ScheduleBatch | None, newcomers: Container[Any] = ()) -> bool:
    """It costs throughput, so only a streamed reply gets it. Pipeline stages have their order."""
    if running is None or running.is_prefill_only:
        return False
    if not any(req.stream and not req.finished() and req not in newcomers for req in running.reqs):
        return False
    is_ours = running.model_config.is_scale_seq
    return is_ours and switches.interleaves() and get_pp_group().world_size == 1


def decode_first(proceed: Callable[[], Any], scheduler: Scheduler, running: ScheduleBatch) -> Any:
    last = scheduler.last_batch  # its own requests have just had a token, and have not waited
    if is_prefill(last) and interleaves(running, last.reqs) and _leaves_room(scheduler, running):
        return NextBatchPlan(batch_to_run=None, running_batch=running)
    return proceed()


def _leaves_room(scheduler: Scheduler, running: ScheduleBatch) -> bool:
    """sglang keeps no slots for the rest of a chunked prompt, and dies if they are gone."""
    if (req := scheduler.chunked_req) is None:
        return True
    rest = len(req.origin_input_ids) + len(req.output_ids) - prefix_tokens(req)
    pool = scheduler.pool_stats_observer.get_pool_stats()
    # A finished request has given up its KV, but stays in the batch until the next decode step.
    unfinished = [index for index, each in enumerate(running.reqs) if not each.finished()]
    needed = rest + scheduler.page_size + running.new_tokens_required_next_decode(unfinished)
    return bool(needed < pool.full_available_size + pool.full_evictable_size)

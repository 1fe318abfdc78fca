"""What the scheduler does when the pool runs out, as a pool of wide slots often does."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sglang.srt.disaggregation.decode import DecodePreallocQueue
    from sglang.srt.managers.schedule_batch import ScheduleBatch
    from sglang.srt.managers.scheduler import Scheduler


def retracts_last(batch: ScheduleBatch, kept: list[int]) -> bool:
    """Whether to retract a batch's only request, which sglang would end with HTTP 500.

    Every request is cut to fit the pool alone. So the slots that it lacks are another
    micro-batch's, a session's or those of a prompt still in transfer, and it can wait for them.
    """
    if not batch.model_config.is_scale_seq:
        return False
    return not batch.check_decode_mem(selected_indices=kept)


def cap_reserve(
    proceed: Callable[[], tuple[int, Any]], queue: DecodePreallocQueue
) -> tuple[int, Any]:
    """The free slots that a decode server wants before it resumes a request: at most the pool."""
    num_tokens, windows = proceed()
    return min(num_tokens, queue.max_total_num_tokens), windows


def forget_merged_prefill(scheduler: Scheduler) -> None:
    """A micro-batch's last prefill stays until it has another step, and is merged each time."""
    if scheduler.server_args.pp_size > 1:
        scheduler.last_mbs = [
            None if each is scheduler.last_batch else each for each in scheduler.last_mbs
        ]

"""Sends a decode step's tokens before the prefill that follows it.

sglang sends them after the next launch. Launching a prefill takes about 20 ms, or its whole chunk
if it waits for the GPU, as when CUDA loads a kernel. Sending first idles the GPU for about 1 ms.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from sglang.srt.scale_seq.scheduler.interleave.order import interleaves, is_prefill

if TYPE_CHECKING:
    from sglang.srt.managers.schedule_batch import ScheduleBatch
    from sglang.srt.managers.scheduler import Scheduler


def before_batch(
    proceed: Callable[[], bool],
    scheduler: Scheduler,
    batch: ScheduleBatch | None,
    last: ScheduleBatch | None,
) -> bool:
    return proceed() or (is_prefill(batch) and _is_awaited(last))


def before_chunk(
    proceed: Callable[[], bool], scheduler: Scheduler, last: ScheduleBatch | None
) -> bool:
    """Where sglang asks before it schedules, only the next chunk of a prompt is foreseeable."""
    return proceed() or (scheduler.chunked_req is not None and _is_awaited(last))


def _is_awaited(last: ScheduleBatch | None) -> bool:
    return last is not None and last.forward_mode.is_decode() and interleaves(last)

"""Mixed chunks under speculation: each running request rides along with one token, and no chain.

The host must then know every request's length, so a step's result is read before such a prefill
is put together.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from sglang.srt.scale_seq.compat import args as compat_args

if TYPE_CHECKING:
    from sglang.srt.managers.schedule_batch import ScheduleBatch
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.server_args import ServerArgs

_READ = object()  # in place of a result that has been processed


def keep_flag(proceed: Callable[[], None], server_args: ServerArgs) -> None:
    if not compat_args.model_config(server_args).is_scale_seq:
        return proceed()
    asked = compat_args.view(server_args).enable_mixed_chunk
    compat_args.change(server_args, {"enable_mixed_chunk": False})
    proceed()
    compat_args.change(server_args, {"enable_mixed_chunk": asked})


def _may_mix(scheduler: Scheduler) -> bool:
    has_prompts = scheduler.waiting_queue or scheduler.grammar_manager.grammar_queue
    mixes = scheduler.is_mixed_chunk and scheduler.draft_worker is not None
    return bool(mixes and (has_prompts or scheduler.chunked_req is not None))


def read_result_first(proceed: Callable[[], bool], scheduler: Scheduler, last: Any) -> bool:
    return proceed() or (last is not None and _may_mix(scheduler))


def read_result(scheduler: Scheduler) -> None:
    """Where the event loop has no such choice. It will come to the entry all the same."""
    queue = getattr(scheduler, "result_queue", None)
    if queue and queue[0][1] is not _READ and _may_mix(scheduler):
        batch, result = queue[0]
        scheduler.process_batch_result(batch, result)
        batch.reqs = []  # from 0.5.22, sglang drops those that it expects this result to finish
        queue[0] = (batch, _READ)


def skip_if_read(proceed: Callable[[], None], _: Scheduler, batch: Any, result: Any) -> None:
    if result is not _READ:
        proceed()


def as_plain_step(batch: ScheduleBatch, running: ScheduleBatch) -> None:
    """Before 0.5.19 sglang mixes only a plain decode step. The chain's first slot serves as its."""
    if running.spec_algorithm.is_none():
        return
    running.seq_lens_cpu = torch.tensor([req.seqlen for req in running.reqs])
    running.seq_lens = running.seq_lens_cpu.to(running.device, non_blocking=True)
    table = running.req_to_token_pool.req_to_token
    running.out_cache_loc = table[running.req_pool_indices, running.seq_lens - 1].long()
    for req in running.reqs:
        req.kv_committed_len += 1

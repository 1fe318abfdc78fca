"""What sglang's scheduler lacks before 1.0.1, for a window pool that is often full."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from sglang.srt.environ import envs
from sglang.srt.scale_seq.compat.releases import within

if TYPE_CHECKING:
    from sglang.srt.managers.schedule_batch import ScheduleBatch
    from sglang.srt.managers.schedule_policy import PrefillAdder


def free_overdue(batch: ScheduleBatch) -> None:
    """sglang frees in every 128th pass, if that one decodes, and never in a session's prefill."""
    config = batch.model_config
    if not config.is_hybrid_swa:
        return
    if batch.forward_mode.is_decode():
        if within(">=0.5.21"):  # it frees by each request's length
            return
        allowed = config.sliding_window_size + envs.SGLANG_SWA_EVICTION_INTERVAL.get()
        for req in batch.reqs:
            if req.decode_batch_idx and req.seqlen - 1 - req.kv.swa_evicted_seqlen > allowed:
                batch._evict_swa(req, req.seqlen - 1)
        return
    for req, num_held in zip(batch.reqs, batch.prefix_lens, strict=True):
        if req.session is not None and req.session.streaming:
            batch._evict_swa(req, num_held)


def wait_for_whole_chunk(proceed: Callable[[], int], adder: PrefillAdder) -> int:
    """The length of a shortened first chunk: none. Our window pool always has room in the end."""
    pools = adder.token_to_kv_pool_allocator.get_kvcache()
    return 0 if getattr(pools, "holds_any_request", False) else proceed()


def free_at_once(proceed: Callable[[], None], allocator: Any) -> None:
    """0.5.18 looks the slots up after a batch's results, when a node may have been given others."""
    is_outside, allocator.is_not_in_free_group = allocator.is_not_in_free_group, True
    proceed()
    allocator.is_not_in_free_group = is_outside

"""The slots of a decode step in which no request begins a page, which is most steps of a few."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from sglang.srt.mem_cache.allocator.paged import PagedTokenToKVPoolAllocator
from sglang.srt.scale_seq.compat.scheduler import count_decoded

if TYPE_CHECKING:
    from sglang.srt.managers.schedule_batch import ScheduleBatch


def allocate(
    proceed: Callable[[], torch.Tensor], batch: ScheduleBatch, tokens_each: int
) -> torch.Tensor:
    """Each follows its request's last slot, so the allocator has nothing to do."""
    allocator, lengths = batch.token_to_kv_pool_allocator, batch.seq_lens_cpu.tolist()
    is_plain = tokens_each == 1 and type(allocator) is PagedTokenToKVPoolAllocator
    if not (is_plain and all(length % allocator.page_size for length in lengths)):
        return proceed()
    pool, rows = batch.req_to_token_pool, batch.req_pool_indices
    slots: torch.Tensor = pool.req_to_token[rows, batch.seq_lens - 1].add_(1)
    pool.write((rows, batch.seq_lens), slots)
    for req in batch.reqs:
        count_decoded(req)
    return slots.long()

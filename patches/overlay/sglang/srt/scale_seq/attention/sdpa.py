"""Attention on the CPU, through PyTorch's SDPA."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch.nn.functional import scaled_dot_product_attention

from sglang.srt.scale_seq.attention.base import Attend, Cache, RowBackend, RowBatch

if TYPE_CHECKING:
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch


class SdpaBackend(RowBackend):
    def plan(self, batch: RowBatch) -> Attend:
        sequences = []
        starts = batch.q_starts.tolist()
        for index, num_keys in enumerate(batch.kv_rows.tolist()):
            start, end = starts[index : index + 2]
            pages = batch.page_table[index, : -(-num_keys // self.page_rows)].long()
            num_earlier = num_keys - (end - start)
            visible = torch.ones(end - start, num_keys, dtype=torch.bool).tril_(num_earlier)
            if batch.window_rows:
                visible.triu_(num_earlier - batch.window_rows + 1)
            sequences.append((slice(start, end), pages, visible))

        def attend(q: torch.Tensor, cache: Cache, out: torch.Tensor) -> None:
            for rows, pages, visible in sequences:
                k, v = (pool[pages].flatten(0, 1)[: visible.shape[1]] for pool in cache)
                queries, k, v = (x.to(q.dtype).transpose(0, 1)[None] for x in (q[rows], k, v))
                result = scaled_dot_product_attention(queries, k, v, visible, enable_gqa=True)
                out[rows] = result[0].transpose(0, 1)

        return attend

    def fill(
        self,
        batch: RowBatch,
        forward_batch: ForwardBatch,
        reach: int | None = None,
        to_pool: torch.Tensor | None = None,
    ) -> None:
        lengths, slots = forward_batch.seq_lens, self.req_to_token_pool.req_to_token
        starts = torch.zeros_like(lengths)
        if reach is not None:
            starts = (lengths - batch.q_starts.diff() // self.num_streams - reach).clamp(min=0)
            starts -= starts % self.page_size
        columns = starts[:, None] + torch.arange(batch.page_table.shape[1]) * self.page_size
        columns.clamp_(max=slots.shape[1] - 1)
        first_slots = slots[forward_batch.req_pool_indices[:, None], columns]
        if to_pool is not None:
            first_slots = to_pool[first_slots]
        batch.page_table.copy_(first_slots // self.page_size)
        batch.kv_rows.copy_((lengths - starts) * self.num_streams)

"""Attention on the CPU, through PyTorch's SDPA."""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING

import torch
from torch.nn.functional import scaled_dot_product_attention

from sglang.srt.scale_seq.attention.base import Attend, Cache, RowBackend, RowBatch

if TYPE_CHECKING:
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch
    from sglang.srt.scale_seq.model.layer import RowAttention

_KEYS_A_CALL = 2**14  # sequences of one shape share a call, which copies their keys


class SdpaBackend(RowBackend):
    def plan(self, batch: RowBatch) -> Attend:
        by_shape, starts = defaultdict(list), batch.q_starts.long()
        for index, shape in enumerate(
            zip(starts.diff().tolist(), batch.kv_rows.tolist(), strict=True)
        ):
            by_shape[shape].append(index)
        groups = []
        for (num_queries, num_keys), indices in by_shape.items():
            num_earlier = num_keys - num_queries
            visible = torch.ones(num_queries, num_keys, dtype=torch.bool).tril_(num_earlier)
            if batch.window_rows:
                visible.triu_(num_earlier - batch.window_rows + 1)
            for group in torch.tensor(indices).split(max(_KEYS_A_CALL // max(num_keys, 1), 1)):
                pages = batch.page_table[group, : -(-num_keys // self.page_rows)].long()
                groups.append((starts[group, None] + torch.arange(num_queries), pages, visible))

        def attend(q: torch.Tensor, cache: Cache, out: torch.Tensor) -> None:
            for rows, pages, visible in groups:
                k, v = (x.flatten(1, 2)[:, : visible.shape[1]] for x in self.read(cache, pages))
                queries, k, v = (x.to(q.dtype).transpose(1, 2) for x in (q[rows], k, v))
                result = scaled_dot_product_attention(queries, k, v, visible, enable_gqa=True)
                out[rows] = result.transpose(1, 2)

        return attend

    def read(self, cache: Cache, pages: torch.Tensor) -> Cache:
        return cache[0][pages], cache[1][pages]

    def store(
        self,
        layer: RowAttention,
        qkv: torch.Tensor,
        rotations: torch.Tensor,
        forward_batch: ForwardBatch,
    ) -> torch.Tensor:
        q, k, v = layer.rotated(qkv, rotations)
        slots = self.new_slots(layer.attn.layer_id, forward_batch)
        for pool, heads in zip(self.slots(layer.attn.layer_id), (k, v), strict=True):
            pool[slots] = heads.reshape(-1, *pool.shape[1:])
        return q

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

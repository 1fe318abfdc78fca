"""Attention through FlashAttention 3."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import torch

from sglang.srt.scale_seq.attention.base import Attend, Cache, RowBatch, Scales
from sglang.srt.scale_seq.attention.cascade import CascadeBackend
from sglang.srt.scale_seq.compat.attention import import_fa3
from sglang.srt.scale_seq.kernels.decode_attention import (
    MAX_QUERIES,
    MAX_SEQUENCES,
    StreamK,
    decode_attention,
)
from sglang.srt.scale_seq.kernels.paged_attention import paged_attention
from sglang.srt.scale_seq.kernels.pdl import is_hopper_or_later

if TYPE_CHECKING:
    from sglang.srt.model_executor.model_runner import ModelRunner

_LONG_PASS_ROWS = 2048  # also the largest prefill graph, whose capture compiles the kernel
_STEP_KEYS = 64
_FEW_REQUESTS = 4
_FEW_QUERIES = 16


class Fa3Backend(CascadeBackend):
    def __init__(self, runner: ModelRunner) -> None:
        super().__init__(runner)
        self.fa3 = import_fa3()
        self.query_dtype = self.kv_cache_dtype  # FA3 takes Q, K and V in one type
        self.takes_shortcuts = is_hopper_or_later(self.device) and not self.deterministic

    def plan_last_layer(self, batch: RowBatch) -> Attend | None:
        """FA3 has no mask for every n-th row. Our kernel has, but needs tiles to fill the GPU."""
        if not self.takes_shortcuts or self.num_streams < 4 or batch.max_q_rows < _LONG_PASS_ROWS:
            return None
        return batch.bind(
            paged_attention, tiling=self.wide_tiling, layout=self.layout, stride=self.num_streams
        )

    def plan(self, batch: RowBatch) -> Attend:
        if not (stream_k := self._stream_k(batch)):
            return self.plan_fa3(batch)
        return functools.partial(
            decode_attention, page_table=batch.page_table, kv_rows=batch.kv_rows, stream_k=stream_k
        )

    def _stream_k(self, batch: RowBatch) -> StreamK | None:
        """For a small decode step, where FA3's start and its merge are much of its time."""
        fits = (
            self.takes_shortcuts
            and len(batch.kv_rows) <= MAX_SEQUENCES
            and batch.max_q_rows == self.step_rows
            and self.step_rows * self.num_heads <= MAX_QUERIES * self.num_kv_heads
            and self.kv_cache_dtype == self.dtype
            and self.page_rows % _STEP_KEYS == 0
            and not (batch.window_rows or batch.packed_rows)
        )
        if not fits:
            return None
        sms = max(self.num_sms // self.num_kv_heads, 1)  # for each KV head
        is_narrow = self.step_rows * self.num_heads <= _FEW_QUERIES * self.num_kv_heads
        is_few = len(batch.kv_rows) <= 2 * _FEW_REQUESTS
        if is_narrow and is_few and self.page_rows % (2 * _STEP_KEYS) == 0:
            return StreamK(2 * _STEP_KEYS, sms, num_stages=5, queries=_FEW_QUERIES)
        if len(batch.kv_rows) <= _FEW_REQUESTS:
            return StreamK(_STEP_KEYS, sms, num_stages=7)
        # Shared pages come from L2, faster than one program an SM can use them.
        return StreamK(_STEP_KEYS, 2 * sms, num_stages=5)

    def plan_fa3(self, batch: RowBatch, causal: bool = True) -> Attend:
        num_sequences, num_pages = batch.page_table.shape
        shared = {
            "cache_seqlens": batch.kv_rows,
            "cu_seqlens_q": batch.q_starts,
            # FA3 loads a page in one piece only if a sequence may have more than a tile of queries.
            "max_seqlen_q": batch.max_q_rows * (2 if batch.packed_rows else 1),
            "causal": causal,
            "window_size": (batch.window_rows - 1, 0) if batch.window_rows else (-1, -1),
            # 0 lets FA3 split the keys. A cascade's prefixes come split already.
            "num_splits": 1 if batch.packed_rows or self.deterministic else 0,
        }
        schedule = self.fa3.get_scheduler_metadata(
            batch_size=num_sequences,
            max_seqlen_k=num_pages * self.page_rows,  # what the kernel takes it to be
            num_heads=self.num_heads * (batch.packed_rows or 1),
            num_heads_k=self.num_kv_heads,
            headdim=self.head_dim,
            qkv_dtype=self.query_dtype,
            page_size=self.page_rows,
            **shared,
        )

        def attend(
            q: torch.Tensor, cache: Cache, out: torch.Tensor, scales: Scales = None
        ) -> torch.Tensor:
            k_scale = v_scale = None
            if scales is not None:
                k_scale, v_scale = (x.expand(num_sequences, self.num_kv_heads) for x in scales)
            _, lse, *_ = self.fa3.flash_attn_with_kvcache(
                q,
                *cache,
                page_table=batch.page_table,
                scheduler_metadata=schedule,
                return_softmax_lse=True,
                k_descale=k_scale,
                v_descale=v_scale,
                out=out,
                **shared,
            )
            return lse

        return attend

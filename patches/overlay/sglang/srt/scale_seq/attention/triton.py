"""Attention through a Triton kernel, which runs on any card from Ampere on."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import torch

from sglang.srt.scale_seq.attention.base import Attend, RowBatch
from sglang.srt.scale_seq.attention.cascade import CascadeBackend
from sglang.srt.scale_seq.kernels.paged_attention import (
    NARROW,
    Tiling,
    paged_attention,
)

if TYPE_CHECKING:
    from sglang.srt.model_executor.model_runner import ModelRunner

_LARGE_SHARED_MEMORY = (9, 10)  # the compute capabilities that have room for wide tiles
_WARPS_AN_SM = 8  # that the registers hold
_MAX_SPLITS = 32
_MIN_SPLIT_ROWS = 192
_START_ROWS = 256  # a program's start costs as much as so many keys


class TritonBackend(CascadeBackend):
    def __init__(self, runner: ModelRunner) -> None:
        super().__init__(runner)
        is_large = torch.cuda.get_device_capability(self.device)[0] in _LARGE_SHARED_MEMORY
        self.may_widen = is_large and not self.deterministic

    def choose_tiling(self, num_queries: int) -> Tiling:
        """For the (row, head) pairs that a sequence has for one KV head."""
        return self.wide_tiling if self.may_widen and num_queries > NARROW.queries else NARROW

    def plan(self, batch: RowBatch) -> Attend:
        group = self.num_heads // self.num_kv_heads * (batch.packed_rows or 1)
        tiling = self.choose_tiling(batch.max_q_rows * group)
        attend = batch.bind(paged_attention, tiling=tiling, layout=self.layout)
        if self.deterministic or batch.packed_rows:  # a cascade's prefixes come split already
            return attend
        tiles = -(-batch.max_q_rows * group // tiling.queries) * len(batch.kv_rows)
        # Programs a KV head that run at once. Small tiles get more spares, for ragged batches.
        width = max(self.num_sms * _WARPS_AN_SM // tiling.num_warps // self.num_kv_heads, 1)
        num_splits = min(_MAX_SPLITS, width * (2 if tiling == self.wide_tiling else 4) // tiles)
        if num_splits < 2:
            return attend
        # Give each program an even share of the keys, however long each sequence is.
        tiles_each = (batch.q_starts.diff() * group + tiling.queries - 1) // tiling.queries
        share = (tiles_each.long() * (batch.kv_rows + _START_ROWS)).sum() // width
        rows = torch.maximum(share, batch.kv_rows.max() // num_splits)
        split_rows = (rows.clamp(min=_MIN_SPLIT_ROWS - 1) // tiling.keys + 1) * tiling.keys
        return functools.partial(attend, num_splits=num_splits, split_rows=split_rows.int())

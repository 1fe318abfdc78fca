"""An adapter's two thin GEMMs, where each token of a batch may have another adapter.

A program takes a tile of rows and goes through the adapters that it finds there, so the batch
needs no sorting and a graph's grid depends on its rows alone. The first GEMM has too few
columns to fill the GPU, so its features are split among programs, whose sums the second adds.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from sglang.srt.scale_seq.kernels.pdl import await_inputs, pdl_options

RANK_STEP = 16
_BLOCK_OUT = 128
_MOST_FEW_ROWS = 512


class LoraSlots(NamedTuple):
    """The adapters of one fused projection, by slot. The pool's rank is a multiple of RANK_STEP."""

    a: torch.Tensor  # [slots, parts, rank, in]
    b: torch.Tensor  # [slots, rank, out], the parts side by side
    ranks: torch.Tensor  # [slots]. Beyond its rank, a slot holds zeros.
    widths: tuple[int, ...]  # of the parts
    token_slots: torch.Tensor  # [tokens, or more], -1 for the base model
    rows_per_token: int
    batch_invariant: bool


class _Tiling(NamedTuple):
    rows: int
    ranks: int
    features: int
    splits: int


def _tiling(adapters: LoraSlots, num_rows: int) -> _Tiling:
    assert num_rows <= len(adapters.token_slots) * adapters.rows_per_token
    if num_rows <= _MOST_FEW_ROWS or adapters.batch_invariant:
        return _Tiling(rows=16, ranks=RANK_STEP, features=256, splits=8)
    return _Tiling(rows=32, ranks=math.gcd(adapters.b.shape[1], 64), features=128, splits=2)


@triton.jit
def _route(
    token_slots: tl.tensor, ranks: tl.tensor, row: tl.tensor, num_rows: int, rows_per_token: int
) -> tuple[tl.tensor, tl.tensor]:
    slots = tl.load(token_slots + row // rows_per_token, row < num_rows, other=-1)
    return slots, tl.load(ranks + slots, slots >= 0, other=0)


@triton.jit(do_not_specialize=["num_rows", "rows_per_token"])
def _shrink(
    inputs: tl.tensor,
    a: tl.tensor,
    low: tl.tensor,
    token_slots: tl.tensor,
    ranks: tl.tensor,
    num_rows: int,
    rows_per_token: int,
    IN_SIZE: tl.constexpr,
    PARTS: tl.constexpr,
    RANK: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    first, split = tl.program_id(0) * BLOCK_RANK, tl.program_id(1)
    column = first + tl.arange(0, BLOCK_RANK)
    row = tl.program_id(2) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    slots, row_ranks = _route(token_slots, ranks, row, num_rows, rows_per_token)
    left = tl.where(row_ranks > first % RANK, slots, -1)
    slot = tl.max(left)
    rows = inputs + row.to(tl.int64)[:, None] * IN_SIZE
    target = low + (split * num_rows + row[:, None]) * (PARTS * RANK) + column[None, :]
    await_inputs(PDL)
    while slot >= 0:
        chosen = left == slot
        weights = a + (slot.to(tl.int64) * (PARTS * RANK) + column[None, :]) * IN_SIZE
        sums = tl.zeros((BLOCK_ROWS, BLOCK_RANK), tl.float32)
        for start in range(0, SPAN, BLOCK_IN):
            feature = split * SPAN + start + tl.arange(0, BLOCK_IN)
            inside = feature < IN_SIZE
            x = tl.load(rows + feature[None, :], chosen[:, None] & inside[None, :], other=0.0)
            sums = tl.dot(x, tl.load(weights + feature[:, None], inside[:, None], other=0.0), sums)
        tl.store(target, sums, chosen[:, None])
        left = tl.where(chosen, -1, left)
        slot = tl.max(left)


@triton.jit
def _add_product(
    sums: tl.tensor,
    lows: tl.tensor,
    chosen: tl.tensor,
    split_stride: int,
    weights: tl.tensor,
    inside: tl.tensor,
    SPLITS: tl.constexpr,
) -> tl.tensor:
    b = tl.load(weights, inside[None, :], other=0.0)
    x = tl.load(lows, chosen[:, None], other=0.0)
    for split in tl.static_range(1, SPLITS):
        x += tl.load(lows + split * split_stride, chosen[:, None], other=0.0)
    return tl.dot(x.to(b.dtype), b, sums)


@triton.jit(do_not_specialize=["num_rows", "rows_per_token"])
def _expand(
    low: tl.tensor,
    b: tl.tensor,
    base: tl.tensor,
    out: tl.tensor,
    token_slots: tl.tensor,
    ranks: tl.tensor,
    num_rows: int,
    rows_per_token: int,
    BASE_SIZE: tl.constexpr,
    OUT_SIZE: tl.constexpr,
    SECOND_PART: tl.constexpr,
    THIRD_PART: tl.constexpr,
    PARTS: tl.constexpr,
    RANK: tl.constexpr,
    SPLITS: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    start = tl.program_id(0) * BLOCK_OUT
    part = (start >= SECOND_PART).to(tl.int32) + (start >= THIRD_PART).to(tl.int32)
    column = start + tl.arange(0, BLOCK_OUT)
    row = tl.program_id(1) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    slots, row_ranks = _route(token_slots, ranks, row, num_rows, rows_per_token)
    left = tl.where(row_ranks > 0, slots, -1)
    slot = tl.max(left)
    inside, stride = column < OUT_SIZE, num_rows * (PARTS * RANK)
    written = (row < num_rows if GATED else left >= 0)[:, None] & inside[None, :]
    source = base + row.to(tl.int64)[:, None] * BASE_SIZE + column[None, :]
    await_inputs(PDL)
    sums = tl.load(source, written, other=0.0).to(tl.float32)
    up = tl.load(source + OUT_SIZE, written, other=0.0).to(tl.float32) if GATED else sums
    while slot >= 0:
        chosen = left == slot
        for first in range(0, tl.max(tl.where(chosen, row_ranks, 0)), BLOCK_RANK):
            rank = first + tl.arange(0, BLOCK_RANK)
            lows = low + (row[:, None] * PARTS + part) * RANK + rank[None, :]
            weights = b + (slot.to(tl.int64) * RANK + rank[:, None]) * BASE_SIZE + column[None, :]
            sums = _add_product(sums, lows, chosen, stride, weights, inside, SPLITS)
            if GATED:
                up = _add_product(
                    up, lows + RANK, chosen, stride, weights + OUT_SIZE, inside, SPLITS
                )
        left = tl.where(chosen, -1, left)
        slot = tl.max(left)
    if GATED:
        sums = sums * tl.sigmoid(sums) * up
    tl.store(out + row.to(tl.int64)[:, None] * OUT_SIZE + column[None, :], sums, written)


def shrink(inputs: torch.Tensor, adapters: LoraSlots) -> torch.Tensor:
    """inputs @ A.T as [splits, rows, parts * rank]. What no row's adapter reaches is not set."""
    num_rows, in_size = inputs.shape
    _, num_parts, rank, _ = adapters.a.shape
    tile = _tiling(adapters, num_rows)
    span = triton.cdiv(in_size, tile.splits * tile.features) * tile.features
    num_splits = triton.cdiv(in_size, span)
    low = inputs.new_empty(num_splits, num_rows, num_parts * rank, dtype=torch.float32)
    _shrink[(num_parts * rank // tile.ranks, num_splits, triton.cdiv(num_rows, tile.rows))](
        inputs.contiguous(),
        adapters.a,
        low,
        adapters.token_slots,
        adapters.ranks,
        num_rows,
        adapters.rows_per_token,
        IN_SIZE=in_size,
        PARTS=num_parts,
        RANK=rank,
        SPAN=span,
        BLOCK_ROWS=tile.rows,
        BLOCK_RANK=tile.ranks,
        BLOCK_IN=tile.features,
        num_stages=3,
        **pdl_options(inputs.device),
    )
    return low


def expand(
    base: torch.Tensor, low: torch.Tensor, adapters: LoraSlots, gated: bool = False
) -> torch.Tensor:
    """base + low @ B.T, written over `base`; or if `gated`, silu(gate) * up of that sum's halves.

    Ungated, the widths of several parts are multiples of 16.
    """
    base, (num_rows, base_size) = base.contiguous(), base.shape
    out = base.new_empty(num_rows, base_size // 2) if gated else base
    tile = _tiling(adapters, num_rows)
    has_borders = len(adapters.widths) > 1 and not gated
    block_out = math.gcd(_BLOCK_OUT, *adapters.widths) if has_borders else _BLOCK_OUT
    _expand[(triton.cdiv(out.shape[1], block_out), triton.cdiv(num_rows, tile.rows))](
        low,
        adapters.b,
        base,
        out,
        adapters.token_slots,
        adapters.ranks,
        num_rows,
        adapters.rows_per_token,
        BASE_SIZE=base_size,
        OUT_SIZE=out.shape[1],
        SECOND_PART=adapters.widths[0],
        THIRD_PART=sum(adapters.widths[:2]),
        PARTS=len(adapters.widths),
        RANK=adapters.b.shape[1],
        SPLITS=len(low),
        GATED=gated,
        BLOCK_ROWS=tile.rows,
        BLOCK_RANK=tile.ranks,
        BLOCK_OUT=block_out,
        num_stages=1,
        **pdl_options(base.device),
    )
    return out

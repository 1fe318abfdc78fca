"""Into a cascade's pass over the shared prefixes, and out of it again.

There, one query holds the rows of several requests: [kv_heads, seats, rows, group, head_dim].
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from sglang.srt.scale_seq.kernels.pdl import await_inputs, pdl_options

_BLOCK_HEADS = 16


class Packing(NamedTuple):
    places: torch.Tensor  # [requests]: its tile * `num_seats` + its seat
    depths: torch.Tensor  # [requests]: the pages of its prefix
    num_parts: int  # a tile's queries: one for each part of the prefix
    num_seats: int


@triton.jit
def _locate(
    places: tl.tensor,
    head: tl.tensor,
    PARTS: tl.constexpr,
    SEATS: tl.constexpr,
    ROWS: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tuple:
    """The first query that holds this program's row, and where each head is in it."""
    place = tl.load(places + tl.program_id(0) // ROWS)
    row = (head // GROUP * SEATS + place % SEATS) * ROWS + tl.program_id(0) % ROWS
    return place // SEATS * PARTS, row * GROUP + head % GROUP


@triton.jit
def _pack(
    q: tl.tensor,
    packed: tl.tensor,
    places: tl.tensor,
    PARTS: tl.constexpr,
    SEATS: tl.constexpr,
    ROWS: tl.constexpr,
    GROUP: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    head = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[:, None]
    exists, feature = head < HEADS, tl.arange(0, HEAD_DIM)
    await_inputs(PDL)
    first, folded_head = _locate(places, head, PARTS, SEATS, ROWS, GROUP)
    values = tl.load(q + (tl.program_id(0) * HEADS + head) * HEAD_DIM + feature, exists)
    for part in tl.static_range(PARTS):
        at = (first + part) * SEATS * ROWS * HEADS + folded_head
        tl.store(packed + at * HEAD_DIM + feature, values, exists)


@triton.jit
def _merge(
    out: tl.tensor,
    tail_lse: tl.tensor,
    prefix_out: tl.tensor,
    prefix_lse: tl.tensor,
    depths: tl.tensor,
    places: tl.tensor,
    PARTS: tl.constexpr,
    SEATS: tl.constexpr,
    ROWS: tl.constexpr,
    GROUP: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, num_rows = tl.program_id(0).to(tl.int64), tl.num_programs(0)
    head = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[:, None]
    exists, feature = head < HEADS, tl.arange(0, HEAD_DIM)
    await_inputs(PDL)
    first, folded_head = _locate(places, head, PARTS, SEATS, ROWS, GROUP)
    depth, num_queries = tl.load(depths + row // ROWS), num_rows // ROWS * PARTS
    target = out + (row * HEADS + head) * HEAD_DIM + feature
    weighted = tl.load(target, exists).to(tl.float32)
    peak = tl.load(tail_lse + head * num_rows + row, exists, other=0.0)
    total = tl.full(peak.shape, 1, tl.float32)
    for part in tl.static_range(PARTS):
        has_keys = depth * (part + 1) // PARTS > depth * part // PARTS
        used, query = head < tl.where(has_keys, HEADS, 0), first + part
        lse = tl.load(prefix_lse + folded_head * num_queries + query, used, other=-float("inf"))
        at = query * SEATS * ROWS * HEADS + folded_head
        values = tl.load(prefix_out + at * HEAD_DIM + feature, used, other=0.0)
        new_peak = tl.maximum(peak, lse)
        decay, weight = tl.exp(peak - new_peak), tl.exp(lse - new_peak)
        weighted, total, peak = weighted * decay + values * weight, total * decay + weight, new_peak
    tl.store(target, weighted / total, exists)


def pack_queries(q: torch.Tensor, num_kv_heads: int, packing: Packing) -> torch.Tensor:
    """With room for a tile a request. An empty seat holds anything, and its result is not read."""
    num_requests, head_dim = len(packing.places), q.shape[2]
    packed = q.new_empty(packing.num_parts * packing.num_seats, *q.shape)
    _launch(_pack, q, num_kv_heads, packing, packed)
    return packed.view(packing.num_parts * num_requests, -1, head_dim)


def merge_prefix(
    out: torch.Tensor,  # [requests * rows, heads, head_dim]: the tails', overwritten
    tail_lse: torch.Tensor,  # [heads, requests * rows]
    prefix_out: torch.Tensor,  # shaped like the packed queries
    prefix_lse: torch.Tensor,
    num_kv_heads: int,
    packing: Packing,
) -> None:
    tensors = (tail_lse.contiguous(), prefix_out, prefix_lse.contiguous(), packing.depths)
    _launch(_merge, out, num_kv_heads, packing, *tensors)


def _launch(
    kernel: triton.JITFunction,
    rows: torch.Tensor,
    num_kv_heads: int,
    packing: Packing,
    *tensors: torch.Tensor,
) -> None:
    num_rows, num_heads, head_dim = rows.shape
    kernel[num_rows, triton.cdiv(num_heads, _BLOCK_HEADS)](
        rows,
        *tensors,
        packing.places,
        PARTS=packing.num_parts,
        SEATS=packing.num_seats,
        ROWS=num_rows // len(packing.places),
        GROUP=num_heads // num_kv_heads,
        HEADS=num_heads,
        HEAD_DIM=head_dim,
        BLOCK=_BLOCK_HEADS,
        **pdl_options(rows.device),
    )

"""A decode step's attention on Hopper, in which reading the KV is all that costs.

As in a stream-K GEMM, each program takes an even share of all the sequences' key tiles.
A sequence that several programs share is merged by a second kernel. Both use PDL.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from sglang.srt.scale_seq.kernels.paged_attention import LN_2
from sglang.srt.scale_seq.kernels.pdl import await_inputs, pdl_options

MAX_SEQUENCES = 32
MAX_QUERIES = 64  # a sequence's (row, head) pairs, for one KV head


class StreamK(NamedTuple):
    keys: int  # in a tile; a page holds whole tiles
    num_programs: int  # programs a KV head
    num_stages: int  # two for each tile that is fetched ahead: its page number, then its keys
    queries: int = MAX_QUERIES  # in a tile, which has all of a sequence's


@triton.jit
def _line_up(kv_rows: tl.tensor, count: int, KEYS: tl.constexpr, MOST: tl.constexpr) -> tl.tuple:
    """Where each sequence's tiles start and end. One without keys has an empty tile."""
    sequence = tl.arange(0, MOST)
    lengths = tl.load(kv_rows + sequence, sequence < count, other=0)
    tiles = tl.where(sequence < count, tl.maximum(tl.cdiv(lengths, KEYS), 1), 0)
    ends = tl.cumsum(tiles, 0)
    return ends - tiles, ends, lengths


@triton.jit
def _pick(values: tl.tensor, index: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, values.shape[0]) == index, values, 0))


@triton.jit(do_not_specialize=["table_stride", "num_sequences"])
def _attend(
    queries: tl.tensor,
    k_pool: tl.tensor_descriptor,
    v_pool: tl.tensor_descriptor,
    page_table: tl.tensor,
    table_stride: int,
    kv_rows: tl.tensor,
    num_sequences: int,
    parts: tl.tensor,
    part_lse: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    SCALE: tl.constexpr,
    GROUP: tl.constexpr,
    PAGE_ROWS: tl.constexpr,
    QUERIES: tl.constexpr,
    ROWS: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    KEYS: tl.constexpr,
    MOST: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    kv_head, program = tl.program_id(0), tl.program_id(1)
    starts, ends, lengths = _line_up(kv_rows, num_sequences, KEYS, MOST)
    all_tiles = tl.max(ends)
    in_use = tl.minimum(all_tiles, tl.num_programs(1))
    low, high = program * all_tiles // in_use, (program + 1) * all_tiles // in_use
    first_sequence = tl.sum((ends <= low).to(tl.int32))
    end_sequence = tl.sum(((starts < high) & (starts < ends)).to(tl.int32))
    packed, feature = tl.arange(0, QUERIES), tl.arange(0, HEAD_DIM)[None, :]
    query, head = packed // GROUP, kv_head * GROUP + packed % GROUP
    exists = query < ROWS
    await_inputs(PDL)

    for sequence in range(first_sequence, end_sequence):
        start, end = _pick(starts, sequence), _pick(ends, sequence)
        num_keys, row = _pick(lengths, sequence), sequence * ROWS + query
        last_visible = num_keys - tl.maximum(ROWS - query, 1)
        place = (row * HEADS + head)[:, None] * HEAD_DIM + feature
        q = tl.load(queries + place, exists[:, None], other=0.0)
        pages = page_table + sequence * table_stride
        peak = tl.full((QUERIES,), -1e30, tl.float32)  # finite, for a row that sees no key
        total, weighted = tl.zeros_like(peak), tl.zeros((QUERIES, HEAD_DIM), tl.float32)
        for tile in range(tl.maximum(low, start) - start, tl.minimum(high, end) - start):
            # Rows past the last key may hold NaN. So the last tile moves back until it ends at
            # that key, and what it then has before the page's start arrives as zeros.
            first_key = tile * KEYS
            back = tl.maximum(first_key + KEYS - num_keys, 0)
            page, within = tl.load(pages + first_key // PAGE_ROWS), first_key % PAGE_ROWS - back
            k = k_pool.load([page, within, kv_head * HEAD_DIM]).reshape(KEYS, HEAD_DIM)
            v = v_pool.load([page, within, kv_head * HEAD_DIM]).reshape(KEYS, HEAD_DIM)
            column = tl.arange(0, KEYS)[None, :]
            visible = (column >= back) & (column <= (last_visible - first_key + back)[:, None])
            scores = tl.where(visible, tl.dot(q, k.T), -float("inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1) * SCALE)
            weights, decay = tl.exp2(scores * SCALE - new_peak[:, None]), tl.exp2(peak - new_peak)
            total, peak = total * decay + tl.sum(weights, 1), new_peak
            weighted = tl.dot(weights.to(v.dtype), v, weighted * decay[:, None])
        result = weighted / tl.maximum(total, 1e-30)[:, None]
        logs = (peak + tl.log2(total)) * LN_2
        if low <= start and end <= high:
            tl.store(out + place, result, exists[:, None])
            tl.store(lse + head * num_sequences * ROWS + row, logs, exists)
        else:  # no other pair of a program and a sequence has this sum
            at = ((program + sequence) * ROWS + query) * HEADS + head
            tl.store(parts + at[:, None] * HEAD_DIM + feature, result, exists[:, None])
            tl.store(part_lse + at, logs, exists)


@triton.jit(do_not_specialize=["num_sequences"])
def _merge(
    kv_rows: tl.tensor,
    num_sequences: int,
    parts: tl.tensor,
    part_lse: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    PROGRAMS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    KEYS: tl.constexpr,
    MOST: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, sequence = tl.program_id(0), tl.program_id(0) // ROWS
    starts, ends, _ = _line_up(kv_rows, num_sequences, KEYS, MOST)
    all_tiles = tl.max(ends)
    in_use = tl.minimum(all_tiles, PROGRAMS)
    first = ((_pick(starts, sequence) + 1) * in_use - 1) // all_tiles
    last = (_pick(ends, sequence) * in_use - 1) // all_tiles
    head = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    exists, feature = head < HEADS, tl.arange(0, HEAD_DIM)
    await_inputs(PDL)
    if first == last:
        return

    peak = tl.full((BLOCK_HEADS, 1), -1e30, tl.float32)
    total, weighted = tl.zeros_like(peak), tl.zeros((BLOCK_HEADS, HEAD_DIM), tl.float32)
    for start in range(first, last + 1, BLOCK_PARTS):
        program = start + tl.arange(0, BLOCK_PARTS)[None, :]
        used = exists & (program <= last)
        at = ((program + sequence) * ROWS + row % ROWS) * HEADS + head
        logs = tl.load(part_lse + at, used, other=-float("inf"))
        values = tl.load(parts + at[:, :, None] * HEAD_DIM + feature, used[:, :, None], other=0.0)
        new_peak = tl.maximum(peak, tl.max(logs, 1, keep_dims=True))
        weights, decay = tl.exp(logs - new_peak), tl.exp(peak - new_peak)
        total, peak = total * decay + tl.sum(weights, 1, keep_dims=True), new_peak
        weighted = weighted * decay + tl.sum(values * weights[:, :, None], 1)
    result = weighted / tl.maximum(total, 1e-30)
    tl.store(out + (row * HEADS + head) * HEAD_DIM + feature[None, :], result, exists)
    tl.store(lse + head * num_sequences * ROWS + row, peak + tl.log(total), exists)


def decode_attention(
    q: torch.Tensor,  # [sequences * rows, heads, head_dim]
    cache: tuple[torch.Tensor, torch.Tensor],  # K and V: [pages, page rows, kv_heads, head_dim]
    out: torch.Tensor,  # written, shaped like q
    *,
    page_table: torch.Tensor,  # [sequences, pages]
    kv_rows: torch.Tensor,  # [sequences], read early: the kernel ahead must not write it
    stream_k: StreamK,
) -> torch.Tensor:
    """Fill `out`, and return the log of each softmax's denominator: [heads, sequences * rows]."""
    (num_rows, num_heads, head_dim), count = q.shape, len(kv_rows)
    _, page_rows, num_kv_heads, _ = cache[0].shape
    lse = q.new_empty(num_heads, num_rows, dtype=torch.float32)
    part_lse = lse.new_empty(stream_k.num_programs + count, num_rows // count, num_heads)
    shared = (kv_rows, count, lse.new_empty(*part_lse.shape, head_dim), part_lse, out, lse)
    sizes = {"ROWS": num_rows // count, "HEADS": num_heads, "HEAD_DIM": head_dim}
    sizes |= {"KEYS": stream_k.keys, "MOST": MAX_SEQUENCES, **pdl_options(q.device)}
    _attend[num_kv_heads, stream_k.num_programs](
        q,
        *(TensorDescriptor.from_tensor(x.flatten(2), [1, stream_k.keys, head_dim]) for x in cache),
        page_table,
        page_table.stride(0),
        *shared,
        SCALE=head_dim**-0.5 / math.log(2),
        GROUP=num_heads // num_kv_heads,
        PAGE_ROWS=page_rows,
        QUERIES=stream_k.queries,
        num_stages=stream_k.num_stages,
        **sizes,
    )
    block_parts = 16 if count < 3 else 4
    block_heads = 32 // block_parts
    _merge[num_rows, triton.cdiv(num_heads, block_heads)](
        *shared, stream_k.num_programs, block_heads, block_parts, num_stages=1, **sizes
    )
    return lse

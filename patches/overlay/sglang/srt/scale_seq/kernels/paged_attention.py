"""Attention of several query rows a sequence over a paged cache.

A tile packs the query heads that share a KV head, so a decoding token reads its KV once. Where
that leaves the GPU short of programs, the keys are split among several and merged afterwards.
Key tiles start at fixed positions: without a split, a row's result does not depend on its batch.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from sglang.srt.scale_seq.kernels.pdl import await_inputs, pdl_options

LN_2 = tl.constexpr(math.log(2))
_MERGED_VECTORS = 32  # by one program, of one warp


class Tiling(NamedTuple):
    queries: int  # (row, head) pairs
    keys: int
    num_warps: int
    num_stages: int


# Fits the 99 KB of shared memory of the smallest cards, and serves deterministic mode.
NARROW = Tiling(queries=64, keys=64, num_warps=4, num_stages=3)
WIDE = Tiling(queries=128, keys=128, num_warps=8, num_stages=3)


class Layout(NamedTuple):
    """How a pool holds K and V."""

    read: triton.JITFunction  # as `_read`
    accumulate_few: triton.JITFunction | None  # as `_accumulate`, for tiles of few queries
    finish: triton.JITFunction | None  # what the weighted sum of V then goes through
    num_kv_heads: int
    page_rows: int
    slot_rows: int
    slot_size: int  # in the pool's elements


@triton.jit
def locate(
    pages: tl.tensor,
    start: int,
    end_key: int,
    PAGE_ROWS: tl.constexpr,
    SLOT_ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tuple:
    """Each key of the tile at `start`, as a slot and the rows from there. They may share a slot."""
    within = tl.arange(0, KEYS)
    if PAGE_ROWS % KEYS == 0 and KEYS % SLOT_ROWS == 0:
        page, slot = tl.load(pages + start // PAGE_ROWS), start % PAGE_ROWS // SLOT_ROWS
    else:
        page = tl.load(pages + (start + within) // PAGE_ROWS, start + within < end_key, other=0)
        slot, within = 0, (start + within) % PAGE_ROWS
    return page.to(tl.int64) * (PAGE_ROWS // SLOT_ROWS) + slot, within


@triton.jit
def hide(
    scores: tl.tensor, key: tl.tensor, last_visible: tl.tensor, WINDOW: tl.constexpr
) -> tl.tensor:
    scores = tl.where(key[None, :] <= last_visible[:, None], scores, -float("inf"))
    if WINDOW:
        scores = tl.where(key[None, :] > last_visible[:, None] - WINDOW, scores, -float("inf"))
    return scores


@triton.jit
def _read(
    pool: tl.tensor,
    kv_head: int,
    slot: tl.tensor,
    within: tl.tensor,
    is_held: tl.tensor | None,
    KV_HEADS: tl.constexpr,
    SLOT_ROWS: tl.constexpr,
    SLOT_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> tl.tensor:
    """One head's rows, as `locate` gives them. Any that are not held come as zeros."""
    rows = pool + slot * SLOT_SIZE + (within * SLOT_SIZE + kv_head * HEAD_DIM)
    at = rows[:, None] + tl.arange(0, HEAD_DIM)[None, :]
    return tl.load(at) if is_held is None else tl.load(at, is_held[:, None], other=0.0)


@triton.jit
def _accumulate(
    state: tl.tuple,
    q: tl.tensor,
    k_pool: tl.tensor,
    v_pool: tl.tensor,
    kv_head: int,
    pages: tl.tensor,
    first_key: int,
    end_key: int,
    last_visible: tl.tensor,
    scale: tl.tensor,
    READ: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SLOT_ROWS: tl.constexpr,
    SLOT_SIZE: tl.constexpr,
    PAGE_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    WINDOW: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tuple:
    """Fold the keys from `first_key` to `end_key` into a running softmax, in base 2."""
    peak, total, weighted = state
    for start in range(first_key, end_key, BLOCK_KEYS):
        key = start + tl.arange(0, BLOCK_KEYS)
        slot, within = locate(pages, start, end_key, PAGE_ROWS, SLOT_ROWS, BLOCK_KEYS)
        k = READ(k_pool, kv_head, slot, within, None, KV_HEADS, SLOT_ROWS, SLOT_SIZE, q.shape[1])
        scores, held = tl.dot(q, tl.trans(k.to(q.dtype))), key < end_key if MASKED else None
        if MASKED:
            scores = hide(scores, key, last_visible, WINDOW)
        v = READ(v_pool, kv_head, slot, within, held, KV_HEADS, SLOT_ROWS, SLOT_SIZE, q.shape[1])
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights = tl.exp2(tl.fma(scores, scale, -new_peak[:, None]))
        decay = tl.exp2(peak - new_peak)
        total = tl.fma(total, decay, tl.sum(weights, 1))
        weighted = tl.dot(weights.to(q.dtype), v.to(q.dtype), weighted * decay[:, None])
        peak = new_peak
    return peak, total, weighted


@triton.jit(do_not_specialize=["table_stride", "num_rows"])
def _attend(
    queries: tl.tensor,
    k_pool: tl.tensor,
    v_pool: tl.tensor,
    kv_scales: tl.tensor,
    page_table: tl.tensor,
    q_starts: tl.tensor,
    kv_rows: tl.tensor,
    split_rows: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    table_stride: int,
    num_rows: int,
    ACCUMULATE: tl.constexpr,
    READ: tl.constexpr,
    FINISH: tl.constexpr,
    SLOT_ROWS: tl.constexpr,
    SLOT_SIZE: tl.constexpr,
    SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_ROWS: tl.constexpr,
    STRIDE: tl.constexpr,
    WINDOW: tl.constexpr,  # 0 for none
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    GROUP: tl.constexpr = HEADS // KV_HEADS
    kv_head, sequence, split = tl.program_id(0) % KV_HEADS, tl.program_id(1), tl.program_id(2)
    tile = (tl.num_programs(0) - 1 - tl.program_id(0)) // KV_HEADS  # the longest start first
    q_start, num_keys = tl.load(q_starts + sequence), tl.load(kv_rows + sequence)
    num_queries = tl.load(q_starts + sequence + 1) - q_start
    if split_rows is not None:
        split_size = tl.load(split_rows)
    await_inputs(PDL)
    if tile * BLOCK_QUERIES >= num_queries // STRIDE * GROUP:
        return
    packed = tile * BLOCK_QUERIES + tl.arange(0, BLOCK_QUERIES)
    query, head = (packed // GROUP + 1) * STRIDE - 1, kv_head * GROUP + packed % GROUP
    exists, row = query < num_queries, (q_start + query).to(tl.int64)
    lse_at = lse + (split * HEADS + head).to(tl.int64) * num_rows + row

    last_visible = num_keys - tl.maximum(num_queries - query, 1)
    first_key, end_key = 0, tl.max(last_visible) + 1
    if split_rows is not None:
        first_key = split * split_size
        end_key = tl.minimum(end_key, first_key + split_size)
        if first_key >= end_key:
            tl.store(lse_at, -float("inf"), exists)
            return
    if WINDOW:
        oldest = tl.maximum(tl.min(last_visible) - WINDOW + 1, 0)
        first_key = tl.maximum(oldest // BLOCK_KEYS * BLOCK_KEYS, first_key)
    all_visible = tl.minimum(tl.min(last_visible) + 1, end_key) // BLOCK_KEYS * BLOCK_KEYS
    all_visible = tl.maximum(all_visible, first_key)

    feature = tl.arange(0, HEAD_DIM)[None, :]
    place = (row * HEADS + head)[:, None] * HEAD_DIM + feature
    q = tl.load(queries + place, exists[:, None], other=0.0)
    if q.dtype.is_fp8():  # as FA3 takes them; the softmax's weights need more bits
        q = q.to(tl.bfloat16)
    pages = page_table + sequence.to(tl.int64) * table_stride
    state = (
        tl.full((BLOCK_QUERIES,), -1e30, tl.float32),  # finite, for a row that sees no key
        tl.zeros((BLOCK_QUERIES,), tl.float32),
        tl.zeros((BLOCK_QUERIES, HEAD_DIM), tl.float32),
    )
    scale = tl.full((), SCALE, tl.float32)
    if kv_scales is not None:
        scale *= tl.load(kv_scales)
    if WINDOW:  # the tiles that some of the queries have left behind
        seen_by_all = tl.cdiv(tl.maximum(tl.max(last_visible) - WINDOW + 1, 0), BLOCK_KEYS)
        seen_by_all = tl.minimum(tl.maximum(seen_by_all * BLOCK_KEYS, first_key), all_visible)
        state = ACCUMULATE(
            state,
            q,
            k_pool,
            v_pool,
            kv_head,
            pages,
            first_key,
            seen_by_all,
            last_visible,
            scale,
            READ,
            KV_HEADS,
            SLOT_ROWS,
            SLOT_SIZE,
            PAGE_ROWS,
            BLOCK_KEYS,
            WINDOW,
            True,
        )
        first_key = seen_by_all
    for masked in tl.static_range(2):
        state = ACCUMULATE(
            state,
            q,
            k_pool,
            v_pool,
            kv_head,
            pages,
            all_visible if masked else first_key,
            end_key if masked else all_visible,
            last_visible,
            scale,
            READ,
            KV_HEADS,
            SLOT_ROWS,
            SLOT_SIZE,
            PAGE_ROWS,
            BLOCK_KEYS,
            WINDOW,
            masked,
        )
    peak, total, weighted = state
    result = weighted / tl.maximum(total, 1e-30)[:, None]
    if FINISH is not None:
        result = FINISH(result)
    if kv_scales is not None:
        result *= tl.load(kv_scales + 1)
    tl.store(
        out + split.to(tl.int64) * num_rows * HEADS * HEAD_DIM + place, result, exists[:, None]
    )
    tl.store(lse_at, (peak + tl.log2(total)) * LN_2, exists)


@triton.jit(do_not_specialize=["num_splits"])
def _merge_splits(
    parts: tl.tensor,
    part_lse: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    num_splits: int,
    FINISH: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, num_rows = tl.program_id(0).to(tl.int64), tl.num_programs(0)
    head = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    split, feature = tl.arange(0, BLOCK_SPLITS).to(tl.int64)[None, :], tl.arange(0, HEAD_DIM)
    await_inputs(PDL)
    logs = tl.load(
        part_lse + (split * HEADS + head) * num_rows + row, split < num_splits, other=-float("inf")
    )
    peak = tl.maximum(tl.max(logs, 1, keep_dims=True), -1e30)
    weights = tl.exp(logs - peak)
    starts = ((split * num_rows + row) * HEADS + head) * HEAD_DIM
    values = tl.load(parts + starts[:, :, None] + feature, (weights > 0)[:, :, None], other=0.0)
    total = tl.sum(weights, 1, keep_dims=True)
    result = tl.sum(values * weights[:, :, None], 1) / tl.maximum(total, 1e-30)
    if FINISH is not None:
        result = FINISH(result)
    tl.store(out + (row * HEADS + head) * HEAD_DIM + feature[None, :], result)
    tl.store(lse + head * num_rows + row, peak + tl.log(total))


def paged_attention(
    q: torch.Tensor,  # [rows, heads, head_dim]
    cache: tuple[torch.Tensor, torch.Tensor],  # K and V: [pages, page rows, kv_heads, head_dim]
    out: torch.Tensor,  # written, shaped like q
    kv_scales: torch.Tensor | None = None,  # [2]: what the cache's K and V are multiplied by
    *,
    page_table: torch.Tensor,  # [sequences, pages]
    q_starts: torch.Tensor,  # [sequences + 1]
    kv_rows: torch.Tensor,  # [sequences]
    max_q_rows: int,
    tiling: Tiling,
    layout: Layout | None = None,  # of a cache that is not shaped as above
    window_rows: int | None = None,  # the last keys that a query sees, its own included
    stride: int = 1,  # only the last of each `stride` queries attends, and gets a result
    num_splits: int = 1,
    split_rows: torch.Tensor | None = None,  # keys a split: a multiple of `tiling.keys`
) -> torch.Tensor:
    """Fill `out`, and return the log of each softmax's denominator: [heads, rows].

    The lengths are read early, so the kernel ahead must not write them.
    """
    num_rows, num_heads, head_dim = q.shape
    if layout is None:
        _, page_rows, num_kv_heads, _ = cache[0].shape
        layout = Layout(_read, None, None, num_kv_heads, page_rows, 1, num_kv_heads * head_dim)
    num_kv_heads = layout.num_kv_heads
    lse = q.new_empty(num_heads, num_rows, dtype=torch.float32)
    parts, part_lse = out, lse
    if split_rows is not None:
        parts, part_lse = lse.new_empty(num_splits, *q.shape), lse.new_empty(num_splits, *lse.shape)
    num_tiles = triton.cdiv(max_q_rows // stride * num_heads // num_kv_heads, tiling.queries)
    sizes = {"HEADS": num_heads, "HEAD_DIM": head_dim, **pdl_options(q.device)}
    _attend[num_tiles * num_kv_heads, len(kv_rows), num_splits](
        q,
        *cache,
        kv_scales,
        page_table,
        q_starts,
        kv_rows,
        split_rows,
        parts,
        part_lse,
        page_table.stride(0),
        num_rows,
        ACCUMULATE=(tiling.queries < NARROW.queries and layout.accumulate_few) or _accumulate,
        READ=layout.read,
        FINISH=layout.finish if split_rows is None else None,
        SLOT_ROWS=layout.slot_rows,
        SLOT_SIZE=layout.slot_size,
        SCALE=head_dim**-0.5 / math.log(2),
        KV_HEADS=num_kv_heads,
        PAGE_ROWS=layout.page_rows,
        STRIDE=stride,
        WINDOW=window_rows or 0,
        BLOCK_QUERIES=tiling.queries,
        BLOCK_KEYS=tiling.keys,
        num_warps=tiling.num_warps,
        num_stages=tiling.num_stages,
        **sizes,
    )
    if split_rows is not None:
        block = max(triton.next_power_of_2(num_splits), 4)
        heads = math.gcd(num_heads, max(_MERGED_VECTORS // block, 1))
        _merge_splits[num_rows, num_heads // heads](
            *(parts, part_lse, out, lse, num_splits, layout.finish),
            BLOCK_HEADS=heads,
            BLOCK_SPLITS=block,
            num_warps=1,
            **sizes,
        )
    return lse

"""Reading 4-bit KV, whose format is in `packing.py`.

A decode step dequantises nothing. A code that is masked out of its word is a subnormal float16,
which tensor cores multiply exactly. Scales and zeros then act on the scores and on the softmax's
weights. With more queries than that, a tile has more scores than codes, and is dequantised.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from sglang.srt.scale_seq.kernels.nibbles import (
    IS_INTERPRETED,
    dequantised,
    halves,
    quarters,
    whole,
)
from sglang.srt.scale_seq.kernels.paged_attention import Layout, Tiling, hide, locate

# Two stages for each tile that is fetched ahead: its page number, then its keys.
STEP = Tiling(queries=32, keys=64, num_warps=2, num_stages=5)
WIDE = Tiling(queries=128, keys=128, num_warps=8, num_stages=7)

_SUBNORMAL = tl.constexpr(2.0**-24)  # float16's smallest
_GAIN = tl.constexpr(128.0)  # keeps a small weight, times V's scale, from underflowing
_UNPACKED_ROWS = 32


@triton.jit
def places(
    pool: tl.tensor,
    kv_head: int,
    slot: tl.tensor,
    within: tl.tensor,
    KV_HEADS: tl.constexpr,
    SLOT_ROWS: tl.constexpr,
    SLOT_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> tl.tuple:
    """Of the words and the ranges of one head's rows, as `locate` gives them."""
    WORDS: tl.constexpr = HEAD_DIM // 4
    first, later = pool + slot * SLOT_SIZE, within // SLOT_ROWS * SLOT_SIZE
    vector = kv_head * SLOT_ROWS + within % SLOT_ROWS
    ranges = (later + KV_HEADS * SLOT_ROWS * WORDS >> 1) + vector
    words = (first + (later + vector * WORDS))[:, None] + tl.arange(0, WORDS)[None, :]
    return words, first.to(tl.pointer_type(tl.int32)) + ranges


@triton.jit
def _butterfly(x: tl.tensor, STRIDE: tl.constexpr) -> tl.tensor:
    pairs = x.reshape(x.shape[0], x.shape[1] // (2 * STRIDE), 2, STRIDE)
    is_second = tl.arange(0, 2)[:, None].to(tl.float32)
    return tl.fma(pairs, -2 * is_second, tl.sum(pairs, 2, keep_dims=True)).reshape(x.shape)


@triton.jit
def _hadamard(x: tl.tensor) -> tl.tensor:
    """Each row times `packing.hadamard`, which undoes the rotation of V."""
    for stage in tl.static_range(8):
        if 1 << stage < x.shape[1]:
            x = _butterfly(x, 1 << stage)
    return x * x.shape[1] ** -0.5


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
    words_at, ranges_at = places(
        pool, kv_head, slot, within, KV_HEADS, SLOT_ROWS, SLOT_SIZE, HEAD_DIM
    )
    ranges = tl.load(ranges_at[:, None])
    if is_held is not None:
        ranges = tl.where(is_held[:, None], ranges, 0)
    return dequantised(tl.load(words_at), ranges)


@triton.jit
def _codes(words: tl.tensor, QUARTER: tl.constexpr) -> tl.tensor:
    """One quarter's, times `_SUBNORMAL`, and times 16 in an odd quarter."""
    SHIFT: tl.constexpr = 8 * (QUARTER // 2)
    MASK: tl.constexpr = 0xF << 4 * (QUARTER % 2)
    if IS_INTERPRETED:
        codes = ((words >> SHIFT) & MASK).to(tl.int16).to(tl.float16, bitcast=True)
    else:  # the compiler would take the two words of a register apart
        code: tl.constexpr = f"shr.b32 $0, $1, {SHIFT}; and.b32 $0, $0, {MASK * 0x10001};"
        codes = tl.inline_asm_elementwise(code, "=r,r", [words], tl.float16, True, 2)
    return codes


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
    SIZE: tl.constexpr = q.shape[1]
    UNIT: tl.constexpr = _GAIN * _SUBNORMAL
    peak, total, weighted = state
    q = q.to(tl.float16)
    q_sum = tl.sum(q.to(tl.float32), 1)[:, None] * _SUBNORMAL
    q0, q1, q2, q3 = quarters(q)
    q1, q3 = (q1 / 16).to(tl.float16), (q3 / 16).to(tl.float16)
    sum0, sum1, sum2, sum3 = quarters(weighted * UNIT)
    sum1, sum3, zeros = sum1 * 16, sum3 * 16, tl.zeros_like(total)
    scale /= _SUBNORMAL
    for start in range(first_key, end_key, BLOCK_KEYS):
        key = start + tl.arange(0, BLOCK_KEYS)
        slot, within = locate(pages, start, end_key, PAGE_ROWS, SLOT_ROWS, BLOCK_KEYS)
        k_at, k_ranges = places(k_pool, kv_head, slot, within, KV_HEADS, SLOT_ROWS, SLOT_SIZE, SIZE)
        v_at, v_ranges = places(v_pool, kv_head, slot, within, KV_HEADS, SLOT_ROWS, SLOT_SIZE, SIZE)
        k, v = tl.load(k_at), tl.load(v_at)
        k_scale, k_zero = halves(tl.load(k_ranges))
        scores = tl.dot(q1, _codes(k, 1).T, tl.dot(q0, _codes(k, 0).T))
        scores = tl.dot(q3, _codes(k, 3).T, tl.dot(q2, _codes(k, 2).T, scores))
        scores = tl.fma(scores, k_scale[None, :], q_sum * k_zero[None, :])
        of_values = tl.load(v_ranges)
        if MASKED:
            scores = hide(scores, key, last_visible, WINDOW)
            of_values = tl.where(key < end_key, of_values, 0)
        v_scale, v_zero = halves(of_values)
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights = tl.exp2(tl.fma(scores, scale, tl.log2(_GAIN) - new_peak[:, None]))
        decay, peak = tl.exp2(peak - new_peak), new_peak
        total = tl.fma(total, decay, tl.sum(weights, 1) / _GAIN)
        zeros = tl.fma(zeros, decay, tl.sum(weights * v_zero[None, :], 1))
        weights, decay = (weights * v_scale[None, :]).to(tl.float16), decay[:, None]
        sum0 = tl.dot(weights, _codes(v, 0), sum0 * decay)
        sum1 = tl.dot(weights, _codes(v, 1), sum1 * decay)
        sum2 = tl.dot(weights, _codes(v, 2), sum2 * decay)
        sum3 = tl.dot(weights, _codes(v, 3), sum3 * decay)
    return peak, total, whole(sum0, sum1 / 16, sum2, sum3 / 16) / UNIT + zeros[:, None] / _GAIN


def int4_layout(num_streams: int, num_kv_heads: int, page_size: int, slot_words: int) -> Layout:
    page_rows = page_size * num_streams
    return Layout(_read, _accumulate, _hadamard, num_kv_heads, page_rows, num_streams, slot_words)


@triton.jit(do_not_specialize_on_alignment=["pages"])
def _unpack(
    k_pool: tl.tensor,
    v_pool: tl.tensor,
    pages: tl.tensor,
    k_out: tl.tensor,
    v_out: tl.tensor,
    kv_rows: tl.tensor,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    SLOT_ROWS: tl.constexpr,
    SLOT_SIZE: tl.constexpr,
    PAGE_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    start, kv_head = tl.program_id(0) * BLOCK, tl.program_id(1)
    num_rows, key = tl.load(kv_rows), start + tl.arange(0, BLOCK)
    all_rows = tl.cdiv(num_rows, PAGE_ROWS) * PAGE_ROWS
    if start >= all_rows:
        return
    slot, within = locate(pages, start, all_rows, PAGE_ROWS, SLOT_ROWS, BLOCK)
    is_held = key < num_rows
    k = _read(k_pool, kv_head, slot, within, is_held, KV_HEADS, SLOT_ROWS, SLOT_SIZE, HEAD_DIM)
    v = _read(v_pool, kv_head, slot, within, is_held, KV_HEADS, SLOT_ROWS, SLOT_SIZE, HEAD_DIM)
    place = (key.to(tl.int64) * KV_HEADS + kv_head)[:, None] * HEAD_DIM + tl.arange(0, HEAD_DIM)
    exists = (key < all_rows)[:, None]
    tl.store(k_out + place, k, exists)
    tl.store(v_out + place, _hadamard(v.to(tl.float32)), exists)


def unpack_pages(
    cache: tuple[torch.Tensor, torch.Tensor],
    pages: torch.Tensor,
    kv_rows: torch.Tensor,  # one number. The rest of that row's page becomes zeros.
    layout: Layout,
    head_dim: int,
    dtype: torch.dtype,
) -> tuple[torch.Tensor, torch.Tensor]:
    """K in its own basis, and V in the model's: [pages, page rows, kv_heads, head_dim]."""
    shape = (2, len(pages), layout.page_rows, layout.num_kv_heads, head_dim)
    (k, v), all_rows = pages.new_empty(shape, dtype=dtype), len(pages) * layout.page_rows
    _unpack[triton.cdiv(all_rows, _UNPACKED_ROWS), layout.num_kv_heads](
        *cache,
        pages,
        k,
        v,
        kv_rows,
        KV_HEADS=layout.num_kv_heads,
        HEAD_DIM=head_dim,
        SLOT_ROWS=layout.slot_rows,
        SLOT_SIZE=layout.slot_size,
        PAGE_ROWS=layout.page_rows,
        BLOCK=_UNPACKED_ROWS,
    )
    return k, v

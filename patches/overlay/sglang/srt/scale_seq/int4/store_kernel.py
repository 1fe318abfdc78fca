"""QK-norm, RoPE, the change of basis and the rounding to 4 bits, in one pass."""

import torch
import triton
import triton.language as tl

from sglang.srt.scale_seq.int4 import packing
from sglang.srt.scale_seq.int4.read_kernels import places
from sglang.srt.scale_seq.kernels.nibbles import quarters
from sglang.srt.scale_seq.kernels.paged_attention import Layout
from sglang.srt.scale_seq.kernels.pdl import await_inputs, pdl_options
from sglang.srt.scale_seq.kernels.rotate_and_store import normed, rotated

_CLIP, _MAX_SCALE = tl.constexpr(packing.CLIP), tl.constexpr(packing.MAX_SCALE)
_FEW_ROWS = 128  # more are worth larger tiles, each of which reads a matrix


@triton.jit
def _to_bfloat16(x: tl.tensor) -> tl.tensor:
    """The nearest, in the upper half of an int32."""
    bits = x.to(tl.int32, bitcast=True)
    return (bits + 0x7FFF + ((bits >> 16) & 1)) & -0x10000


@triton.jit
def _rounded(vectors: tl.tensor) -> tl.tuple:
    """Their words, and each one's scale and zero in an int32."""
    low, high = tl.min(vectors, 1) * _CLIP, tl.max(vectors, 1) * _CLIP
    scale_bits = _to_bfloat16(tl.clamp((high - low) / 15, 1e-30, _MAX_SCALE))
    zero_bits = _to_bfloat16(low)
    scale, zero = scale_bits.to(tl.float32, bitcast=True), zero_bits.to(tl.float32, bitcast=True)
    codes = tl.clamp((vectors - zero[:, None]) / scale[:, None] + 0.5, 0.0, 15.0).to(tl.int32)
    a, b, c, d = quarters(codes)
    return (a | (b << 4) | (c << 8) | (d << 12)).to(tl.int16), zero_bits | (
        (scale_bits >> 16) & 0xFFFF
    )


@triton.jit(do_not_specialize=["num_rows"])
def _rotate_and_pack(
    qkv: tl.tensor,
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    rotations: tl.tensor,
    slots: tl.tensor,
    means: tl.tensor,
    matrices: tl.tensor,
    q_out: tl.tensor,
    k_pool: tl.tensor,
    v_pool: tl.tensor,
    num_rows: int,
    EPS: tl.constexpr,
    STREAMS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    SLOT_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    HALF: tl.constexpr = HEAD_DIM // 2
    head, row = tl.program_id(0), tl.program_id(1).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    pair = tl.max_contiguous(tl.arange(0, HALF), 4)  # as many as a thread has of the rotations
    feature, exists = tl.arange(0, HEAD_DIM)[None, :], row < num_rows
    is_q, is_v = head < HEADS, head >= HEADS + KV_HEADS
    kv_head = tl.where(is_q, head // (HEADS // KV_HEADS), (head - HEADS) % KV_HEADS)
    index = tl.where(is_q, kv_head, tl.where(is_v, 2 * KV_HEADS, KV_HEADS + kv_head))
    matrix = matrices + (index * HEAD_DIM + pair[:, None]) * HEAD_DIM + feature
    for_low, for_high = tl.load(matrix), tl.load(matrix + HALF * HEAD_DIM)
    weight = (q_weight if is_q else k_weight) + pair[None, :]
    mean, is_k = means + kv_head * HEAD_DIM + pair[None, :], not (is_q or is_v)
    low_weight, high_weight = tl.load(weight), tl.load(weight + HALF)
    low_mean, high_mean = tl.load(mean, is_k, other=0.0), tl.load(mean + HALF, is_k, other=0.0)
    await_inputs(PDL)

    source = qkv + (row[:, None] * (HEADS + 2 * KV_HEADS) + head) * HEAD_DIM + pair
    low = tl.load(source, exists[:, None], other=0.0).to(tl.float32)
    high = tl.load(source + HALF, exists[:, None], other=0.0).to(tl.float32)
    slot = tl.load(slots + row // STREAMS, exists, other=0).to(tl.int64)
    turns = tl.load(rotations + row[:, None] * HEAD_DIM + feature, exists[:, None], other=0.0)
    if not is_v:
        cos, sin = turns.reshape(BLOCK, HALF, 2).split()
        low, high = rotated(*normed(low, high, low_weight, high_weight, EPS), cos, sin)
        low, high = low - low_mean, high - high_mean
    vectors = tl.dot(high.to(for_high.dtype), for_high, tl.dot(low.to(for_low.dtype), for_low))

    if is_q:
        tl.store(
            q_out + (row[:, None] * HEADS + head) * HEAD_DIM + feature, vectors, exists[:, None]
        )
    else:
        words_at, ranges_at = places(
            v_pool if is_v else k_pool,
            kv_head,
            slot,
            row % STREAMS,
            KV_HEADS,
            STREAMS,
            SLOT_SIZE,
            HEAD_DIM,
        )
        words, ranges = _rounded(vectors)
        tl.store(words_at, words, exists[:, None])
        tl.store(ranges_at, ranges, exists)


def rotate_and_pack(
    qkv: torch.Tensor,  # [tokens * n, heads + 2 * kv_heads, head_dim]
    norm_weights: tuple[torch.Tensor, torch.Tensor],  # of Q and of K
    eps: float,
    rotations: torch.Tensor,  # [tokens * n, head_dim / 2, 2]
    cache: tuple[torch.Tensor, torch.Tensor],  # K and V: [slots, words]
    slots: torch.Tensor,  # [tokens]
    means: torch.Tensor,  # [kv_heads, head_dim]
    matrices: torch.Tensor,  # [2 * kv_heads + 1, head_dim, head_dim]
    layout: Layout,
    batch_invariant: bool = False,
) -> torch.Tensor:
    """Write each token's K and V rows to its slot, and return Q in the basis that meets K's."""
    num_rows, all_heads, head_dim = qkv.shape
    q = qkv.new_empty(num_rows, all_heads - 2 * layout.num_kv_heads, head_dim)
    block = 16 if batch_invariant or num_rows <= _FEW_ROWS else 64
    _rotate_and_pack[all_heads, triton.cdiv(num_rows, block)](
        qkv,
        *norm_weights,
        rotations,
        slots,
        means,
        matrices,
        q,
        *cache,
        num_rows,
        EPS=eps,
        STREAMS=layout.slot_rows,
        HEADS=q.shape[1],
        KV_HEADS=layout.num_kv_heads,
        HEAD_DIM=head_dim,
        SLOT_SIZE=layout.slot_size,
        BLOCK=block,
        **pdl_options(qkv.device),
    )
    return q

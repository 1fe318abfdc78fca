"""QK-norm, RoPE and the KV store in one pass over the QKV projection's output."""

import torch
import triton
import triton.language as tl

from sglang.srt.scale_seq.kernels.pdl import await_inputs, pdl_options

_HEADS_PER_PROGRAM = 16


@triton.jit
def normed(
    low: tl.tensor,
    high: tl.tensor,
    low_weight: tl.tensor,
    high_weight: tl.tensor,
    EPS: tl.constexpr,
) -> tl.tuple:
    """RMSNorm, of heads in two halves."""
    squares = tl.sum(low * low + high * high, 1, keep_dims=True)
    scale = tl.rsqrt(squares / (2 * low.shape[1]) + EPS)
    return low * scale * low_weight, high * scale * high_weight


@triton.jit
def rotated(low: tl.tensor, high: tl.tensor, cos: tl.tensor, sin: tl.tensor) -> tl.tuple:
    return low * cos - high * sin, high * cos + low * sin


@triton.jit
def _rotate_and_store(
    qkv: tl.tensor,
    q_weight: tl.tensor | None,
    k_weight: tl.tensor | None,
    rotations: tl.tensor,
    slots: tl.tensor,
    q_out: tl.tensor,
    k_pool: tl.tensor,
    v_pool: tl.tensor,
    kv_scales: tl.tensor,
    EPS: tl.constexpr,
    STREAMS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    HALF: tl.constexpr = HEAD_DIM // 2
    row = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[:, None]
    pair = tl.arange(0, HALF)[None, :]
    exists = head < HEADS + 2 * KV_HEADS
    is_q = head < HEADS
    is_v = (head >= HEADS + KV_HEADS) & exists
    is_k = (head >= HEADS) & (head < HEADS + KV_HEADS)
    if q_weight is not None and k_weight is not None:
        low_weight = tl.where(is_q, tl.load(q_weight + pair), tl.load(k_weight + pair))
        upper = HALF + pair
        high_weight = tl.where(is_q, tl.load(q_weight + upper), tl.load(k_weight + upper))
    await_inputs(PDL)

    source = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * HEAD_DIM + pair
    low = tl.load(source, exists, other=0.0).to(tl.float32)
    high = tl.load(source + HALF, exists, other=0.0).to(tl.float32)
    cos, sin = tl.split(
        tl.load(rotations + row * HEAD_DIM + pair[:, :, None] * 2 + tl.arange(0, 2))
    )
    pool_row = tl.load(slots + row // STREAMS).to(tl.int64) * STREAMS + row % STREAMS

    low_normed, high_normed = low, high
    if q_weight is not None:
        low_normed, high_normed = normed(low, high, low_weight, high_weight, EPS)
    low_rotated, high_rotated = rotated(low_normed, high_normed, cos, sin)

    q_at = q_out + (row * HEADS + head) * HEAD_DIM + pair
    k_at = k_pool + (pool_row * KV_HEADS + head - HEADS) * HEAD_DIM + pair
    v_at = v_pool + (pool_row * KV_HEADS + head - HEADS - KV_HEADS) * HEAD_DIM + pair
    tl.store(q_at, low_rotated, is_q)
    tl.store(q_at + HALF, high_rotated, is_q)
    if kv_scales is not None:
        k_scale, v_scale = tl.load(kv_scales), tl.load(kv_scales + 1)
        low_rotated, high_rotated = low_rotated / k_scale, high_rotated / k_scale
        low, high = low / v_scale, high / v_scale
    tl.store(k_at, low_rotated, is_k)
    tl.store(k_at + HALF, high_rotated, is_k)
    tl.store(v_at, low, is_v)
    tl.store(v_at + HALF, high, is_v)


def rotate_and_store(
    qkv: torch.Tensor,  # [tokens * n, heads + 2 * kv_heads, head_dim]
    norm_weights: tuple[torch.Tensor | None, torch.Tensor | None],  # of Q and of K, or of neither
    eps: float,
    rotations: torch.Tensor,  # [tokens * n, head_dim / 2, 2]
    cache: tuple[torch.Tensor, torch.Tensor],  # K and V: [slots, n, kv_heads, head_dim]
    slots: torch.Tensor,  # [tokens]
    query_dtype: torch.dtype,
    kv_scales: torch.Tensor | None = None,  # [2]: what K and V are divided by
) -> torch.Tensor:
    """Write each token's K and V rows to its slot, and return Q: [tokens * n, heads, head_dim]."""
    num_rows, all_heads, head_dim = qkv.shape
    _, num_streams, num_kv_heads, _ = cache[0].shape
    num_heads = all_heads - 2 * num_kv_heads
    q = qkv.new_empty(num_rows, num_heads, head_dim, dtype=query_dtype)
    _rotate_and_store[num_rows, triton.cdiv(all_heads, _HEADS_PER_PROGRAM)](
        qkv,
        *norm_weights,
        rotations,
        slots,
        q,
        *cache,
        kv_scales,
        EPS=eps,
        STREAMS=num_streams,
        HEADS=num_heads,
        KV_HEADS=num_kv_heads,
        HEAD_DIM=head_dim,
        BLOCK=_HEADS_PER_PROGRAM,
        **pdl_options(qkv.device),
    )
    return q

"""The change of basis in which K loses least to rounding. `scale-seq verify` imports this too.

K is stored as `(k - mean) @ for_keys`, and met by `q @ for_queries`. The two matrices undo each
other, and the mean moves all of a query's scores alike, so any fit gives the same softmax until K
is rounded. A good one gives Q and K one covariance, which also tames `k_norm`'s large channels.
"""

from __future__ import annotations

import random
from typing import NamedTuple

import torch

from .packing import hadamard

_MAX_TOKENS, _MAX_ROWS = 512, 2048
_NUM_SAMPLES = 4096
_NEAREST_TOKENS = 64
# Most heads give much of their attention to the first row, whose key is unlike the others.
_FIRST_ROW_SHARE = 0.3
_SHRINKAGE = 0.5  # of a covariance, towards the part that RoPE cannot change
_RIDGE = 1e-4
_GOLDEN_RATIO = (1 + 5**0.5) / 2


class Basis(NamedTuple):
    mean: torch.Tensor  # [kv_heads, head_dim]
    for_queries: torch.Tensor  # [kv_heads, head_dim, head_dim]
    for_keys: torch.Tensor


def fixed_tokens(vocab_size: int, num_streams: int) -> list[int]:
    """They follow Zipf's law, as a BPE vocabulary's ids do in text, and need no tokenizer."""
    rng, count = random.Random(0), max(min(_MAX_TOKENS, _MAX_ROWS // num_streams), 2)
    return [int(vocab_size ** rng.random()) for _ in range(count)]


def fit(
    q: torch.Tensor,  # [rows, heads, head_dim], of `fixed_tokens`, after the norm and RoPE
    k: torch.Tensor,  # [rows, kv_heads, head_dim]
    frequencies: torch.Tensor,  # [head_dim / 2]: RoPE's angles from one token to the next
    context_tokens: int,
) -> Basis:
    """For keys anywhere in the context, and more for its start. The result is on the CPU."""
    samples = torch.arange(_NUM_SAMPLES, dtype=torch.float64, device=k.device)
    spread = (context_tokens / _NEAREST_TOKENS + 1) ** (samples * _GOLDEN_RATIO % 1)
    angles = (_NEAREST_TOKENS * (spread - 1))[:, None, None] * frequencies.double()
    turns, rows = torch.exp(1j * angles).to(torch.complex64), 1 + samples.long() % (len(k) - 1)

    def moved(heads: torch.Tensor) -> torch.Tensor:
        """[kv_heads, samples, head_dim]"""
        pairs = torch.complex(*heads[rows].float().chunk(2, -1)) * turns
        grouped = torch.cat([pairs.real, pairs.imag], -1).unflatten(1, (k.shape[1], -1))
        return grouped.transpose(0, 1).flatten(1, 2)

    q, k = (heads.nan_to_num(0, 0, 0) for heads in (q, k))
    keys, first = moved(k), k[0, :, None].float()
    mean = keys.mean(1, keepdim=True).lerp(first, _FIRST_ROW_SHARE)
    of_keys = _moments(keys - mean).lerp(_moments(first - mean), _FIRST_ROW_SHARE)
    root = torch.linalg.cholesky(_steadied(of_keys))
    values, vectors = torch.linalg.eigh(root.mT @ _steadied(_moments(moved(q))) @ root)
    stretch = vectors * values[:, None] ** 0.25 @ vectors.mT
    for_keys = torch.linalg.solve_triangular(root.mT, stretch, upper=True)
    for_keys = for_keys @ hadamard(k.shape[2]).double()
    return Basis(mean[:, 0].cpu(), for_keys.inverse().mT.float(), for_keys.float())


def _moments(samples: torch.Tensor) -> torch.Tensor:
    return (samples.mT @ samples).cpu().double().nan_to_num(0, 0, 0) / samples.shape[1]


def _steadied(moments: torch.Tensor) -> torch.Tensor:
    """Positive definite and of size 1, whatever the weights: the basis must fit float16."""
    diagonal = moments.diagonal(dim1=1, dim2=2)
    of_pairs = (diagonal + diagonal.roll(diagonal.shape[1] // 2, 1)) / 2
    size = of_pairs.mean(1)[:, None, None].clamp(min=1e-30)
    ridge = _RIDGE * torch.eye(moments.shape[1], device="cpu")
    return moments.lerp(of_pairs.diag_embed(), _SHRINKAGE) / size + ridge

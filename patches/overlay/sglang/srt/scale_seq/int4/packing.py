"""The format, in plain torch. The kernels follow it, and `scale-seq verify` imports it too.

A head's vector is `code * scale + zero`, with codes of 4 bits and the other two in bfloat16. Word w
of a vector has the codes of the w-th feature of each quarter, lowest bits first. A slot holds the
words of all its vectors, by KV head and then by row, and after them each vector's scale and zero.
"""

from __future__ import annotations

import functools

import torch

CLIP = 0.97  # the share of a vector's range that the codes span
MAX_SCALE = 256.0  # the kernel multiplies the softmax's weights by V's scale in float16
_SHIFTS = torch.tensor([0, 4, 8, 12], dtype=torch.int16)[:, None]


@functools.cache
def hadamard(size: int) -> torch.Tensor:
    """Orthogonal and symmetric. It spreads a large feature over all the others."""
    signs = torch.ones(1, 1, device="cpu")
    while len(signs) < size:
        signs = torch.kron(signs.new_tensor([[1, 1], [1, -1]]), signs)
    return signs * size**-0.5


def quantise(vectors: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """To codes, and each vector's (scale, zero)."""
    low, high = (CLIP * x for x in vectors.aminmax(dim=-1, keepdim=True))
    ranges = torch.cat([((high - low) / 15).clamp(1e-30, MAX_SCALE), low], -1).bfloat16()
    scale, zero = ranges.float().chunk(2, -1)
    return ((vectors - zero) / scale + 0.5).clamp(0, 15).to(torch.int16), ranges


def dequantise(codes: torch.Tensor, ranges: torch.Tensor) -> torch.Tensor:
    scale, zero = ranges.float().chunk(2, -1)
    return torch.addcmul(zero, codes, scale)


def pack(vectors: torch.Tensor) -> torch.Tensor:
    """From [slots, n, kv_heads, head_dim] to each slot's words, without its padding."""
    codes, ranges = quantise(vectors.transpose(1, 2))
    words = (codes.unflatten(-1, (4, -1)) << _SHIFTS).sum(-2, dtype=torch.int16)
    return torch.cat([words.flatten(1), ranges.view(torch.int16).flatten(1)], 1)


def unpack(slots: torch.Tensor, num_streams: int, num_kv_heads: int, head_dim: int) -> torch.Tensor:
    """From [..., a slot's words] to [..., n, kv_heads, head_dim]."""
    shape, count = (num_kv_heads, num_streams), num_kv_heads * num_streams
    end = count * head_dim // 4
    words = slots[..., :end].unflatten(-1, (*shape, 1, -1))
    ranges = slots[..., end : end + 2 * count].view(torch.bfloat16).unflatten(-1, (*shape, 2))
    return dequantise(((words >> _SHIFTS) & 15).flatten(-2), ranges).transpose(-2, -3)

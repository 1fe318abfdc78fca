"""Where to score. The server is probably on this host's card, and must not run out of memory."""

from __future__ import annotations

import torch
from transformers import PretrainedConfig

from scale_seq.models.gpu import free_bytes

_LEFT_FOR_THE_SERVER = 4 * 2**30
_CUDA_CONTEXT = 2**30


def choose_device(config: PretrainedConfig, num_rows: int) -> torch.device:
    """The first card with room, or else the CPU. Looking takes none of a card's memory."""
    heads, mlp = config.num_attention_heads, config.intermediate_size
    layer = config.hidden_size * (3 * mlp + 4 * heads * config.head_dim)
    activations = num_rows * (8 * max(mlp, config.hidden_size) + 3 * heads * num_rows)
    needed = 4 * (2 * layer + activations) + _CUDA_CONTEXT + _LEFT_FOR_THE_SERVER
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        if free_bytes(f"GPU-{torch.cuda.get_device_properties(index).uuid}") >= needed:
            return torch.device("cuda", index)
    return torch.device("cpu")

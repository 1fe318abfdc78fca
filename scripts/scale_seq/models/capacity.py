"""Estimate how many tokens the KV pool holds on one card, under sglang's default flags."""

from __future__ import annotations

import math

from scale_seq.models.model_config import ModelConfig

GIB = 2**30
_BYTES_PER_VALUE = 2  # bfloat16, for weights and for the KV cache.
_CUDA_CONTEXT_GIB = 1.0  # What the driver and the CUDA context take before sglang looks.

# What sglang keeps back for activations and CUDA graphs: (cards below this many GiB, GiB).
_DEFAULT_RESERVES = ((35, 4.0), (60, 7.1), (160, 13.5), (math.inf, 26.3))


def kv_bytes_per_token(config: ModelConfig) -> int:
    values_per_row = config.num_layers * 2 * config.num_kv_heads * config.head_dim
    return config.num_streams * values_per_row * _BYTES_PER_VALUE


def host_table_bytes(config: ModelConfig) -> int:
    """The embedding tables, which are in pinned host memory."""
    return config.num_streams * config.vocab_size * config.hidden_size * _BYTES_PER_VALUE


def gpu_weight_bytes(config: ModelConfig) -> int:
    """The body and the head. A tied head is a copy of the first table."""
    num_values = sum(math.prod(shape) for shape in config.body_shapes().values())
    return (num_values + config.vocab_size * config.hidden_size) * _BYTES_PER_VALUE


def estimate_pool_tokens(config: ModelConfig, card_gib: float) -> int:
    """Tokens in the pool of an idle card whose total memory, as nvidia-smi has it, is given."""
    reserve_gib = next(gib for limit, gib in _DEFAULT_RESERVES if card_gib < limit)
    static_fraction = 1 - reserve_gib / card_gib
    pool_bytes = (card_gib - _CUDA_CONTEXT_GIB) * GIB * static_fraction - gpu_weight_bytes(config)
    return max(0, int(pool_bytes // kv_bytes_per_token(config)))

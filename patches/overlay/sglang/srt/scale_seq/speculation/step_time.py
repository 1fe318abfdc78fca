"""An estimate of a decode step's time, from the model's shape and an H100's speeds.

Only ratios of it are used, and those differ little between cards.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from sglang.srt.scale_seq.facts import slot_bytes

if TYPE_CHECKING:
    from sglang.srt.model_executor.model_runner import ModelRunner

_BYTES_A_SECOND = 3e12
_OPERATIONS_A_SECOND = 6.5e14
_LAYER_SECONDS = 28e-6  # between its kernels
# Of a weight, for a row. FP8 is multiplied twice as fast, and an int32 packs eight 4-bit values.
_OPERATIONS = {torch.float8_e4m3fn: 1, torch.int32: 16}


@dataclass(frozen=True)
class StepTime:
    """For one rank. A token's operations count all its rows."""

    num_layers: int
    weight_bytes: float
    token_operations: float
    kv_token_bytes: float
    attention_operations: float  # of one token with another

    @classmethod
    def of(cls, runner: ModelRunner) -> StepTime:
        config, tp_size, model = runner.model_config, runner.server_args.tp_size, runner.model
        weights, streams = list(model.model.layers.parameters()), config.rows_per_token
        kv_values = 2 * config.num_hidden_layers * streams * config.head_dim  # of one head
        return cls(
            config.num_hidden_layers,
            sum(each.nbytes for each in (*weights, model.lm_head.weight)),
            streams * sum(each.numel() * _OPERATIONS.get(each.dtype, 2) for each in weights),
            2 * config.num_hidden_layers * slot_bytes(config, tp_size, runner.kv_cache_dtype),
            2 * kv_values * streams * config.num_attention_heads / tp_size,
        )

    def seconds(self, num_requests: int, kv_tokens: int, width: int) -> float:
        """`kv_tokens` are those of all the requests."""
        gemms = _overlapped(self.weight_bytes, num_requests * width * self.token_operations)
        attention = _overlapped(self.kv_token_bytes, width * self.attention_operations)
        return self.num_layers * _LAYER_SECONDS + gemms + kv_tokens * attention


def _overlapped(num_bytes: float, operations: float) -> float:
    return math.hypot(num_bytes / _BYTES_A_SECOND, operations / _OPERATIONS_A_SECOND)

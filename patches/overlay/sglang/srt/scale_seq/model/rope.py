"""RoPE at row positions."""

from __future__ import annotations

import torch
from torch import nn
from transformers import PretrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from sglang.srt.scale_seq.config import num_streams
from sglang.srt.scale_seq.rules.checkpoint import position_scale


class RowRotations(nn.Module):
    """Works out a step's rotations once for all layers.

    A cache would have to reach n times the context, and take 0.5 GB from the KV pool at n=8.
    """

    frequencies: torch.Tensor
    magnitude: torch.Tensor
    streams: torch.Tensor

    def __init__(self, config: PretrainedConfig) -> None:
        super().__init__()
        device, rope = torch.get_default_device(), config.rope_parameters
        with torch.device("cpu"):  # the same bits on every device: late rows magnify any gap
            if rope["rope_type"] == "default":
                exponents = torch.arange(0, config.head_dim, 2).float() / config.head_dim
                frequencies, magnitude = 1.0 / rope["rope_theta"] ** exponents, 1.0
            else:
                frequencies, magnitude = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
            frequencies = frequencies.float() / getattr(config, position_scale.FIELD, 1)
        for name, tensor in (
            ("frequencies", frequencies),
            ("magnitude", torch.tensor(magnitude, dtype=torch.float32)),
            ("streams", torch.arange(num_streams(config))),
        ):
            self.register_buffer(name, tensor.to(device), persistent=False)

    def forward(self, positions: torch.Tensor) -> torch.Tensor:
        """Token positions [tokens] to (cos, sin) [tokens * n, head_dim / 2, 2], in float32."""
        row_positions = torch.add(self.streams, positions[:, None], alpha=len(self.streams))
        angles = row_positions.view(-1, 1) * self.frequencies
        return torch.view_as_real(torch.polar(self.magnitude, angles))


def rotate(heads: torch.Tensor, rotations: torch.Tensor) -> torch.Tensor:
    """Rotate [rows, heads, head_dim], pairing each feature with the one half a head away."""
    cos, sin = rotations[:, None].unbind(-1)
    low, high = heads.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(heads.dtype)

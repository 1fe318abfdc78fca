"""What the GEMMs take: plain values, FP8 values with a scale for each row, or 4-bit weights."""

from __future__ import annotations

from typing import Literal, NamedTuple

import torch

# What a GEMM does with `inputs @ weight.T`. If gated, the weight is gate above up, and the
# result is silu(gate) * up.
Epilogue = Literal["stored", "gated", "added"]


class Matrix(NamedTuple):
    """`gemm_w4a16.py` has the shapes of one with 4 bits."""

    values: torch.Tensor  # [rows, features], contiguous
    scales: torch.Tensor | None = None  # float32, one a row

    @property
    def is_fp8(self) -> bool:
        return self.values.dtype == torch.float8_e4m3fn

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

    @property
    def has_four_bits(self) -> bool:
        return self.scales is not None and not self.is_fp8


class PartlyNormed(NamedTuple):
    """Rows times an RMS norm's weight. A GEMM applies the norm's scale to its product."""

    values: torch.Tensor  # [rows, features], contiguous
    squares: torch.Tensor  # float32 [parts, rows or more]: of the rows before the weight
    eps: float


class Successor(NamedTuple):
    """The GEMM after this one."""

    weight: torch.Tensor
    gain: torch.Tensor | None = None  # with it, this GEMM also fills `inputs`
    inputs: PartlyNormed | None = None

"""A layer's GEMMs, each with the elementwise work before and after it."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import nn

from sglang.srt.layers.activation import SiluAndMul
from sglang.srt.layers.layernorm import RMSNorm
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
from sglang.srt.runtime_context import get_exec, get_parallel
from sglang.srt.scale_seq.kernels.gemm import is_small, multiply
from sglang.srt.scale_seq.kernels.gemm_small_m import empty_partly_normed
from sglang.srt.scale_seq.kernels.norm import norm_rows, rows_to_fp8
from sglang.srt.scale_seq.kernels.operands import Matrix, PartlyNormed, Successor
from sglang.srt.scale_seq.model.quantised.w4a16 import W4A16Method


class Residual(NamedTuple):
    rows: torch.Tensor
    partly_normed: PartlyNormed | None = None  # for the next GEMM, if the last one did its norm


class Projections(nn.Module):
    """Takes fused paths on Hopper where the weights allow, and sglang's own modules elsewhere.

    The fused paths add in an order that depends on the batch, so deterministic mode has none.
    """

    def __init__(self) -> None:
        super().__init__()
        self.silu_and_mul = SiluAndMul()
        self.fused = (
            torch.get_default_device().type == "cuda"
            and torch.cuda.get_device_capability()[0] == 9
            and get_parallel().tp_size == 1
            and not get_exec().deterministic.enable_deterministic_inference
        )
        # For a linear, the one after it and the norm between them. The gate has none: its
        # programs do not end together, so they would fetch the next weights too early.
        self.successors: dict[LinearBase, tuple[LinearBase, RMSNorm | None]] = {}

    def normed(self, residual: Residual, norm: RMSNorm, linear: LinearBase) -> torch.Tensor:
        """linear(norm(rows))"""
        rows = residual.rows
        if (weight := self._weight(linear)) is None:
            return linear(norm(rows))[0]
        out = rows.new_empty(len(rows), weight.values.shape[-2])
        successor = self._successor(linear, weight, out)
        return multiply(_normed(residual, norm, weight), weight, out, "stored", successor)

    def gated(self, residual: Residual, norm: RMSNorm, linear: LinearBase) -> torch.Tensor:
        """silu(gate) * up, where gate and up are the halves of linear(norm(rows))"""
        rows = residual.rows
        if (weight := self._weight(linear)) is None:
            return self.silu_and_mul(linear(norm(rows))[0])
        out = rows.new_empty(len(rows), weight.values.shape[-2] // 2)
        return multiply(_normed(residual, norm, weight), weight, out, "gated")

    def added(self, rows: torch.Tensor, inputs: torch.Tensor, linear: LinearBase) -> Residual:
        """rows + linear(inputs), written over `rows`"""
        if (weight := self._weight(linear)) is None:
            return Residual(rows.add_(linear(inputs)[0]))
        operand = rows_to_fp8(inputs) if weight.is_fp8 else Matrix(inputs)
        successor = self._successor(linear, weight, rows)
        multiply(operand, weight, rows, "added", successor)
        return Residual(rows, successor.inputs if successor else None)

    def _successor(self, linear: LinearBase, weight: Matrix, out: torch.Tensor) -> Successor | None:
        if not is_small(len(out), weight) or linear not in self.successors:
            return None
        following, norm = self.successors[linear]
        if (next_weight := self._weight(following)) is None:
            return None
        # In float16, the rows times the norm's weight could overflow.
        if norm is None or next_weight.values.dtype != torch.bfloat16:
            return Successor(next_weight.values)
        return Successor(
            next_weight.values, norm.weight, empty_partly_normed(out, norm.variance_epsilon)
        )

    def _weight(self, linear: LinearBase) -> Matrix | None:
        """If it is plain, of 4 bits, or FP8 with a scale an output and none fixed for inputs."""
        if not self.fused or linear.bias is not None:
            return None
        if linear.input_size % 16 or linear.output_size % 16:
            return None
        if isinstance(linear.quant_method, UnquantizedLinearMethod):
            return Matrix(linear.weight)
        if isinstance(linear.quant_method, W4A16Method):
            return Matrix(linear.weight, linear.weight_scale)
        weight, scales = getattr(linear, "weight", None), getattr(linear, "weight_scale", None)
        if weight is None or scales is None or getattr(linear, "input_scale", None) is not None:
            return None
        is_turned = weight.dtype == torch.float8_e4m3fn and weight.t().is_contiguous()
        fits = is_turned and scales.numel() == linear.output_size and scales.dtype == torch.float32
        return Matrix(weight.t(), scales) if fits else None


def _normed(residual: Residual, norm: RMSNorm, weight: Matrix) -> Matrix | PartlyNormed:
    rows, partly_normed = residual
    if partly_normed:
        return partly_normed
    if not weight.is_fp8:
        return Matrix(norm_rows(rows, norm.weight, norm.variance_epsilon))
    return rows_to_fp8(rows, norm.weight, norm.variance_epsilon)

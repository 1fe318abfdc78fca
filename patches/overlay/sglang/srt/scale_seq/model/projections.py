"""A layer's GEMMs, each with the elementwise work before and after it."""

from __future__ import annotations

import torch
from torch import nn

from sglang.srt.layers.activation import SiluAndMul
from sglang.srt.layers.layernorm import RMSNorm
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
from sglang.srt.runtime_context import get_exec, get_parallel
from sglang.srt.scale_seq.kernels.gemm import multiply
from sglang.srt.scale_seq.kernels.norm import norm_rows, rows_to_fp8
from sglang.srt.scale_seq.kernels.operands import Matrix
from sglang.srt.scale_seq.model.quantised.w4a16 import W4A16Method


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

    def normed(self, rows: torch.Tensor, norm: RMSNorm, linear: LinearBase) -> torch.Tensor:
        """linear(norm(rows))"""
        if (weight := self._weight(linear)) is None:
            return linear(norm(rows))[0]
        out = rows.new_empty(len(rows), weight.values.shape[-2])
        return multiply(_normed(rows, norm, weight), weight, out, "stored")

    def gated(self, rows: torch.Tensor, norm: RMSNorm, linear: LinearBase) -> torch.Tensor:
        """silu(gate) * up, where gate and up are the halves of linear(norm(rows))"""
        if (weight := self._weight(linear)) is None:
            return self.silu_and_mul(linear(norm(rows))[0])
        out = rows.new_empty(len(rows), weight.values.shape[-2] // 2)
        return multiply(_normed(rows, norm, weight), weight, out, "gated")

    def added(self, rows: torch.Tensor, inputs: torch.Tensor, linear: LinearBase) -> torch.Tensor:
        """rows + linear(inputs), written over `rows`"""
        if (weight := self._weight(linear)) is None:
            return rows.add_(linear(inputs)[0])
        operand = rows_to_fp8(inputs) if weight.is_fp8 else Matrix(inputs)
        return multiply(operand, weight, rows, "added")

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


def _normed(rows: torch.Tensor, norm: RMSNorm, weight: Matrix) -> Matrix:
    if not weight.is_fp8:
        return Matrix(norm_rows(rows, norm.weight, norm.variance_epsilon))
    return rows_to_fp8(rows, norm.weight, norm.variance_epsilon)

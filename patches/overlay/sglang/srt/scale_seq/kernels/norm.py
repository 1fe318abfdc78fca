"""RMS norm, and rounding to FP8.

The GEMM after them may start early, and fetch its first weights meanwhile.
"""

import torch
import triton
import triton.language as tl
from triton.language.extra import cuda as tl_cuda

from sglang.srt.scale_seq.kernels.operands import Matrix
from sglang.srt.scale_seq.kernels.pdl import pdl_options

_FP8_MAX = tl.constexpr(448.0)


@triton.jit
def _norm(
    inputs: tl.tensor,
    weight: tl.tensor | None,
    out: tl.tensor,
    scales: tl.tensor | None,
    EPS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    if PDL:
        tl_cuda.gdc_launch_dependents()
    feature = tl.arange(0, BLOCK)
    inside, place = feature < SIZE, tl.program_id(0).to(tl.int64) * SIZE + feature
    if weight is not None:
        gain = tl.load(weight + feature, inside, other=0.0)
    if PDL:
        tl_cuda.gdc_wait()
    row = tl.load(inputs + place, inside, other=0.0).to(tl.float32)
    if weight is not None:
        row = row * tl.rsqrt(tl.sum(row * row) / SIZE + EPS) * gain
    if scales is not None:
        scale = tl.maximum(tl.max(tl.abs(row)), 1e-20) / _FP8_MAX
        tl.store(scales + tl.program_id(0), scale)
        row *= 1.0 / scale
    tl.store(out + place, row, inside)


def norm_rows(inputs: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    return _launch(inputs, weight, eps, Matrix(torch.empty_like(inputs))).values


def rows_to_fp8(
    inputs: torch.Tensor, norm_weight: torch.Tensor | None = None, eps: float = 0.0
) -> Matrix:
    """Each row, normed first if there is a weight, scaled to fill the range of e4m3."""
    values = torch.empty_like(inputs, dtype=torch.float8_e4m3fn)
    scales = inputs.new_empty(len(inputs), dtype=torch.float32)
    return _launch(inputs, norm_weight, eps, Matrix(values, scales))


def _launch(inputs: torch.Tensor, weight: torch.Tensor | None, eps: float, out: Matrix) -> Matrix:
    num_rows, size = inputs.shape
    block, options = triton.next_power_of_2(size), pdl_options(inputs.device)
    _norm[(num_rows,)](inputs, weight, *out, eps, size, block, num_warps=8, **options)
    return out

"""A GEMM for Hopper with one tile of the result a program.

With tens of rows, reading the weights is still most of the cost. So, as in `gemm_small_m.py`,
a program fetches its first weights while the kernel before it ends.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra import cuda as tl_cuda
from triton.tools.tensor_descriptor import TensorDescriptor

from sglang.srt.scale_seq.kernels.operands import Epilogue, Matrix
from sglang.srt.scale_seq.kernels.pdl import prefetch_rows


class Tiling(NamedTuple):
    rows: int
    weight_rows: int
    step_bytes: int  # of each row
    num_stages: int
    num_warps: int = 4
    weight_first: bool = False  # the tensor cores' first operand has at least 64 rows


@triton.jit(do_not_specialize=["num_rows"])
def _linear(
    inputs: tl.tensor_descriptor,
    row_scales: tl.tensor | None,
    weight: tl.tensor_descriptor,
    weight_start: tl.tensor,
    out_scales: tl.tensor | None,
    out: tl.tensor,
    num_rows: int,
    OUT_SIZE: tl.constexpr,
    IN_SIZE: tl.constexpr,
    ADD: tl.constexpr,
    WEIGHT_FIRST: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = inputs.block_shape[0]
    HALVES: tl.constexpr = weight.block_shape[0]
    OUT: tl.constexpr = weight.block_shape[1]
    IN: tl.constexpr = weight.block_shape[2]
    first_row, first_column = tl.program_id(0) * ROWS, tl.program_id(1) * OUT
    lane = tl.arange(0, HALVES * OUT)
    weight_row = lane // OUT * OUT_SIZE + tl.minimum(first_column + lane % OUT, OUT_SIZE - 1)
    prefetch_rows(weight_start + weight_row * IN_SIZE, IN_SIZE, 8 if ROWS <= 64 else 4)
    tl_cuda.gdc_wait()

    if WEIGHT_FIRST:
        turned = tl.zeros((HALVES * OUT, ROWS), tl.float32)
        for start in range(0, IN_SIZE, IN):
            weights = weight.load([0, first_column, start]).reshape(HALVES * OUT, IN)
            rows = inputs.load([first_row, start]).T
            if HALVES == 2:
                # This operand goes through registers, which the next step would overwrite while
                # the tensor cores still read them. Using the product makes Triton wait for it.
                turned = tl.fma(tl.dot(weights, rows), 1.0, turned)
            else:
                turned = tl.dot(weights, rows, turned)
        product = turned.T
    else:
        product = tl.zeros((ROWS, HALVES * OUT), tl.float32)
        for start in range(0, IN_SIZE, IN):
            weights = weight.load([0, first_column, start]).reshape(HALVES * OUT, IN)
            product = tl.dot(inputs.load([first_row, start]), weights.T, product)
    tl_cuda.gdc_launch_dependents()

    row, column = first_row + tl.arange(0, ROWS)[:, None], first_column + tl.arange(0, OUT)[None, :]
    if out_scales is not None:
        row_scale = tl.load(row_scales + row, row < num_rows)
        product *= row_scale * tl.load(out_scales + weight_row)[None, :]
    if HALVES == 2:
        gate, up = product.reshape(ROWS, 2, OUT).permute(0, 2, 1).split()
        product = gate * tl.sigmoid(gate) * up
    target, exists = out + row * OUT_SIZE + column, (row < num_rows) & (column < OUT_SIZE)
    if ADD:
        product += tl.load(target, exists)
    tl.store(target, product, exists)


def describe(
    inputs: Matrix, weight: Matrix, epilogue: Epilogue, tile: Tiling
) -> tuple[TensorDescriptor, TensorDescriptor]:
    """A tile of a gated weight holds the same rows of gate and of up."""
    halves, step = 2 if epilogue == "gated" else 1, tile.step_bytes // weight.values.element_size()
    by_half = weight.values.unflatten(0, (halves, -1))
    return (
        TensorDescriptor.from_tensor(inputs.values, [tile.rows, step]),
        TensorDescriptor.from_tensor(by_half, [halves, tile.weight_rows // halves, step]),
    )


def multiply(
    inputs: Matrix, weight: Matrix, out: torch.Tensor, epilogue: Epilogue, tile: Tiling
) -> None:
    input_tiles, weight_tiles = describe(inputs, weight, epilogue, tile)
    num_rows, out_size = out.shape
    _linear[(triton.cdiv(num_rows, tile.rows), triton.cdiv(out_size, weight_tiles.block_shape[1]))](
        input_tiles,
        inputs.scales,
        weight_tiles,
        *weight,
        out,
        num_rows,
        OUT_SIZE=out_size,
        IN_SIZE=weight.values.shape[1],
        ADD=epilogue == "added",
        WEIGHT_FIRST=tile.weight_first,
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
        launch_pdl=True,
    )

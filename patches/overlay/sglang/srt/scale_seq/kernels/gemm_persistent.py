"""A GEMM for Hopper in which each SM takes many tiles.

Its epilogue spares a pass over memory: for the activation, or for the sum with the residual.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from sglang.srt.scale_seq.kernels.gemm_tiled import Tiling, describe
from sglang.srt.scale_seq.kernels.operands import Epilogue, Matrix
from sglang.srt.scale_seq.kernels.pdl import await_inputs, pdl_options

_BAND = 16  # row tiles that run side by side, and share the weights in L2


@triton.jit(do_not_specialize=["num_rows"])
def _linear(
    inputs: tl.tensor_descriptor,
    row_scales: tl.tensor | None,
    weight: tl.tensor_descriptor,
    out_scales: tl.tensor | None,
    out: tl.tensor_descriptor,
    num_rows: int,
    OUT_SIZE: tl.constexpr,
    IN_SIZE: tl.constexpr,
    ADD: tl.constexpr,
    BAND: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = inputs.block_shape[0]
    HALVES: tl.constexpr = weight.block_shape[0]
    OUT: tl.constexpr = weight.block_shape[1]
    IN: tl.constexpr = weight.block_shape[2]
    OUT_TILES: tl.constexpr = (OUT_SIZE + OUT - 1) // OUT
    row_tiles = tl.cdiv(num_rows, ROWS)
    await_inputs(PDL)
    for tile in tl.range(tl.program_id(0), row_tiles * OUT_TILES, tl.num_programs(0), flatten=True):
        band_start, within = tile // (BAND * OUT_TILES) * BAND, tile % (BAND * OUT_TILES)
        band = tl.minimum(row_tiles - band_start, BAND)
        row, column = (band_start + within % band) * ROWS, within // band * OUT
        sums = tl.zeros((ROWS, HALVES * OUT), tl.float32)
        for step in range((IN_SIZE + IN - 1) // IN):
            weights = weight.load([0, column, step * IN]).reshape(HALVES * OUT, IN)
            sums = tl.dot(inputs.load([row, step * IN]), weights.T, sums)
        if HALVES == 2:
            product, up = sums.reshape(ROWS, 2, OUT).permute(0, 2, 1).split()
        else:
            product = sums
        if out_scales is not None:
            by_row = tl.load(row_scales + tl.minimum(row + tl.arange(0, ROWS), num_rows - 1))
            by_column = out_scales + tl.minimum(column + tl.arange(0, OUT), OUT_SIZE - 1)[None, :]
            product = product * by_row[:, None] * tl.load(by_column)
            if HALVES == 2:
                up = up * by_row[:, None] * tl.load(by_column + OUT_SIZE)
        if HALVES == 2:
            half = 0.5 * product  # silu(x) = x/2 * (1 + tanh(x/2)), in one special instruction
            tanh = tl.inline_asm_elementwise(
                "tanh.approx.f32 $0, $1;", "=f,f", [half], tl.float32, True, 1
            )
            product = half * (1 + tanh) * up
        if ADD:
            out.atomic_add([row, column], product.to(out.dtype))  # once, so in no random order
        else:
            out.store([row, column], product.to(out.dtype))


def multiply(
    inputs: Matrix, weight: Matrix, out: torch.Tensor, epilogue: Epilogue, tile: Tiling
) -> None:
    input_tiles, weight_tiles = describe(inputs, weight, epilogue, tile)
    _linear[(torch.cuda.get_device_properties(out.device).multi_processor_count,)](
        input_tiles,
        inputs.scales,
        weight_tiles,
        weight.scales,
        TensorDescriptor.from_tensor(out, [tile.rows, weight_tiles.block_shape[1]]),
        len(out),
        OUT_SIZE=out.shape[1],
        IN_SIZE=weight.values.shape[1],
        ADD=epilogue == "added",
        BAND=_BAND,
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
        **pdl_options(out.device),
    )

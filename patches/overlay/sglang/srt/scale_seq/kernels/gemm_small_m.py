"""A GEMM for so few rows that reading the weights is all that it costs.

The aim is that memory never rests: a GEMM lets the next kernels start as it ends, and the
next GEMM fetches its first weights while the norm between them runs.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from triton.language.extra import cuda as tl_cuda

from sglang.srt.scale_seq.kernels.operands import Epilogue, Matrix
from sglang.srt.scale_seq.kernels.pdl import pdl_options, prefetch_rows

MAX_ROWS = 16
_BLOCK_OUT = 16
_FEW_PROGRAMS = 200  # with fewer, each must keep more bytes in flight
_MANY_FEATURES = 4096  # with fewer, long steps in FP8 would be too few to overlap
_LINES_AHEAD = 8  # cache lines of each weight row; both fewer and more are slower


@triton.jit
def _load_inside(addresses: tl.tensor, inside: tl.tensor, ALL_INSIDE: tl.constexpr) -> tl.tensor:
    return tl.load(addresses) if ALL_INSIDE else tl.load(addresses, inside, other=0.0)


@triton.jit(do_not_specialize=["num_rows"])
def _linear(
    inputs: tl.tensor,
    row_scales: tl.tensor | None,
    weight: tl.tensor,
    out_scales: tl.tensor | None,
    out: tl.tensor,
    num_rows: int,
    OUT_SIZE: tl.constexpr,
    IN_SIZE: tl.constexpr,
    GATED: tl.constexpr,
    ADD: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    SLICES: tl.constexpr,
    SLICE: tl.constexpr,
    LINES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    EVEN: tl.constexpr = IN_SIZE % (SLICES * SLICE) == 0
    row, column = tl.arange(0, BLOCK_ROWS), tl.program_id(0) * BLOCK_OUT + tl.arange(0, BLOCK_OUT)
    held_row, held_column = tl.minimum(row, num_rows - 1), tl.minimum(column, OUT_SIZE - 1)
    columns = weight + held_column * IN_SIZE
    if PDL:
        prefetch_rows(columns, IN_SIZE, LINES)
        if GATED:
            prefetch_rows(columns + OUT_SIZE * IN_SIZE, IN_SIZE, LINES)
        tl_cuda.gdc_wait()

    # What the epilogue needs is loaded first, so that no program ends by waiting for memory.
    target = out + row[None, :] * OUT_SIZE + column[:, None]
    exists = (row < num_rows)[None, :] & (column < OUT_SIZE)[:, None]
    if ADD:
        before = tl.load(target, exists)
    scale, up_scale = 1.0, 1.0
    if out_scales is not None:
        row_scale = tl.load(row_scales + held_row)[None, :]
        scale = row_scale * tl.load(out_scales + held_column)[:, None]
        if GATED:
            up_scale = row_scale * tl.load(out_scales + OUT_SIZE + held_column)[:, None]

    # Each warp sums its own slice of every step's features.
    slices, within = tl.arange(0, SLICES)[:, None, None] * SLICE, tl.arange(0, SLICE)
    across, down = slices + within[None, None, :], slices + within[None, :, None]
    weights = columns[None, :, None] + across  # [slices, out, features]
    rows = inputs + held_row[None, None, :] * IN_SIZE + down
    sums = tl.zeros((SLICES, BLOCK_OUT, BLOCK_ROWS), tl.float32)
    up_sums = tl.zeros_like(sums)
    for start in range(0, IN_SIZE, SLICES * SLICE):
        x = _load_inside(rows + start, down < IN_SIZE - start, EVEN)
        inside = across < IN_SIZE - start
        sums = tl.dot(_load_inside(weights + start, inside, EVEN), x, sums)
        if GATED:
            up_weights = _load_inside(weights + OUT_SIZE * IN_SIZE + start, inside, EVEN)
            up_sums = tl.dot(up_weights, x, up_sums)
    if PDL:
        tl_cuda.gdc_launch_dependents()

    product = tl.sum(sums, 0) * scale
    if GATED:
        product = product * tl.sigmoid(product) * tl.sum(up_sums, 0) * up_scale
    if ADD:
        product += before
    tl.store(target, product, exists)


def multiply(inputs: Matrix, weight: Matrix, out: torch.Tensor, epilogue: Epilogue) -> None:
    """For at most MAX_ROWS rows."""
    num_rows, in_size = inputs.values.shape
    num_programs = triton.cdiv(out.shape[1], _BLOCK_OUT)
    if weight.scales is not None and epilogue != "added" and in_size < _MANY_FEATURES:
        num_slices, slice_size, num_stages = 2, 256, 4
    elif weight.scales is not None:
        num_slices, slice_size, num_stages = (2, 512, 3) if epilogue == "stored" else (4, 256, 3)
    elif epilogue == "added" and num_programs < _FEW_PROGRAMS:
        num_slices, slice_size, num_stages = 4, 128, 4
    else:
        num_slices, slice_size, num_stages = 2, 256, 3
    _linear[(num_programs,)](
        *inputs,
        *weight,
        out,
        num_rows,
        OUT_SIZE=out.shape[1],
        IN_SIZE=in_size,
        GATED=epilogue == "gated",
        ADD=epilogue == "added",
        BLOCK_ROWS=8 if num_rows <= 8 else MAX_ROWS,
        BLOCK_OUT=_BLOCK_OUT,
        SLICES=num_slices,
        SLICE=slice_size,
        LINES=_LINES_AHEAD,
        num_warps=num_slices,
        num_stages=num_stages,
        **pdl_options(out.device),
    )

"""A GEMM for so few rows that reading the weights is all that it costs.

The aim is that memory never rests. As a GEMM ends, it lets the next kernels start and fetches the
next GEMM's first weights. An RMS norm between two GEMMs needs no kernel: the first applies the
norm's weight and sums the squares, and the second scales its product.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from triton.language.extra import cuda as tl_cuda

from sglang.srt.scale_seq.kernels.operands import Epilogue, Matrix, PartlyNormed, Successor
from sglang.srt.scale_seq.kernels.pdl import pdl_options, prefetch_rows, prefetch_share

MAX_ROWS = 16
_BLOCK_OUT = 16
_FEW_PROGRAMS = 200  # with fewer, each must keep more bytes in flight
_MANY_FEATURES = 4096  # with fewer, long steps in FP8 would be too few to overlap
_LINES_AHEAD = {"stored": 4, "gated": 4, "added": 8}  # cache lines of each weight row
_BYTES_AHEAD = 4 * 2**20  # of the next GEMM's weight


@triton.jit
def _load_inside(addresses: tl.tensor, inside: tl.tensor, ALL_INSIDE: tl.constexpr) -> tl.tensor:
    return tl.load(addresses) if ALL_INSIDE else tl.load(addresses, inside, other=0.0)


@triton.jit(do_not_specialize=["num_rows", "share_bytes"])
def _linear(
    inputs: tl.tensor,
    row_scales: tl.tensor | None,
    squares: tl.tensor | None,
    weight: tl.tensor,
    out_scales: tl.tensor | None,
    out: tl.tensor,
    num_rows: int,
    next_weight: tl.tensor | None,
    share_bytes: int,
    gain: tl.tensor | None,
    next_inputs: tl.tensor | None,
    next_squares: tl.tensor | None,
    EPS: tl.constexpr,
    OUT_SIZE: tl.constexpr,
    IN_SIZE: tl.constexpr,
    GATED: tl.constexpr,
    ADD: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_PARTS: tl.constexpr,
    SLICES: tl.constexpr,
    SLICE: tl.constexpr,
    LINES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    EVEN: tl.constexpr = IN_SIZE % (SLICES * SLICE) == 0
    row, column = tl.arange(0, BLOCK_ROWS), tl.program_id(0) * BLOCK_OUT + tl.arange(0, BLOCK_OUT)
    held_row, held_column = tl.minimum(row, num_rows - 1), tl.minimum(column, OUT_SIZE - 1)
    columns = weight + held_column * IN_SIZE
    if gain is not None:
        gains = tl.load(gain + held_column)[:, None]
    if PDL:
        prefetch_rows(columns, IN_SIZE, LINES)
        if GATED:
            prefetch_rows(columns + OUT_SIZE * IN_SIZE, IN_SIZE, LINES)
        tl_cuda.gdc_wait()

    # What the epilogue needs is loaded first, so that no program ends by waiting for memory.
    place = row[None, :] * OUT_SIZE + column[:, None]
    exists = (row < num_rows)[None, :] & (column < OUT_SIZE)[:, None]
    if ADD:
        before = tl.load(out + place, exists)
    if squares is not None:
        part = tl.arange(0, BLOCK_PARTS)[:, None]
        parts = tl.load(squares + part * BLOCK_ROWS + row, part * BLOCK_OUT < IN_SIZE, other=0.0)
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
        if next_weight is not None:
            prefetch_share(next_weight, share_bytes)

    if squares is not None:
        scale = tl.rsqrt(tl.sum(parts, 0) / IN_SIZE + EPS)[None, :]
        up_scale = scale
    product = tl.sum(sums, 0) * scale
    if GATED:
        product = product * tl.sigmoid(product) * tl.sum(up_sums, 0) * up_scale
    if ADD:
        product += before
    tl.store(out + place, product, exists)
    if gain is not None:
        stored = tl.where(exists, product, 0.0).to(out.dtype.element_ty).to(tl.float32)
        tl.store(next_inputs + place, stored * gains, exists)
        tl.store(next_squares + tl.program_id(0) * BLOCK_ROWS + row, tl.sum(stored * stored, 0))


def empty_partly_normed(rows: torch.Tensor, eps: float) -> PartlyNormed:
    """For the GEMM that writes `rows` to fill."""
    shape = triton.cdiv(rows.shape[1], _BLOCK_OUT), _block_rows(len(rows))
    return PartlyNormed(torch.empty_like(rows), rows.new_empty(shape, dtype=torch.float32), eps)


def multiply(
    inputs: Matrix | PartlyNormed,
    weight: Matrix,
    out: torch.Tensor,
    epilogue: Epilogue,
    successor: Successor | None = None,
) -> None:
    """For at most MAX_ROWS rows."""
    num_rows, in_size = inputs.values.shape
    num_programs = triton.cdiv(out.shape[1], _BLOCK_OUT)
    num_slices, slice_size, num_stages = _steps(in_size, num_programs, epilogue, weight.is_fp8)
    if isinstance(inputs, PartlyNormed):
        scales, squares, eps = None, inputs.squares, inputs.eps
    else:
        scales, squares, eps = inputs.scales, None, 0.0
    next_weight, gain, next_inputs = successor or (None, None, None)
    ahead = 0 if next_weight is None else min(next_weight.nbytes, _BYTES_AHEAD)
    share_bytes = ahead // num_programs // 128 * 128
    _linear[(num_programs,)](
        inputs.values,
        scales,
        squares,
        *weight,
        out,
        num_rows,
        next_weight if share_bytes else None,
        share_bytes,
        gain,
        *(next_inputs[:2] if next_inputs else (None, None)),
        EPS=eps,
        OUT_SIZE=out.shape[1],
        IN_SIZE=in_size,
        GATED=epilogue == "gated",
        ADD=epilogue == "added",
        BLOCK_ROWS=_block_rows(num_rows),
        BLOCK_OUT=_BLOCK_OUT,
        BLOCK_PARTS=triton.next_power_of_2(triton.cdiv(in_size, _BLOCK_OUT)),
        SLICES=num_slices,
        SLICE=slice_size,
        LINES=_LINES_AHEAD[epilogue],
        num_warps=num_slices,
        num_stages=num_stages,
        **pdl_options(out.device),
    )


def _block_rows(num_rows: int) -> int:
    return 8 if num_rows <= 8 else MAX_ROWS


def _steps(
    in_size: int, num_programs: int, epilogue: Epilogue, is_fp8: bool
) -> tuple[int, int, int]:
    """The slices in a step, the features in a slice, and the stages."""
    if is_fp8 and epilogue != "added" and in_size < _MANY_FEATURES:
        return 2, 256, 4
    if is_fp8:
        return (2, 512, 3) if epilogue == "stored" else (4, 256, 3)
    if epilogue == "added" and num_programs < _FEW_PROGRAMS:
        return 4, 128, 4
    return 2, 256, 3

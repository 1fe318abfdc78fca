"""A GEMM on 4-bit weights, which it dequantises in registers. It runs on any card from Ampere on.

A weight's `values` are words, [rows, features / 4], and each block of 128 features is a vector of
`nibbles.py`. Its `scales` are [groups, rows, 2], and a weight is `(128 + code + added) * scale`.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra import cuda as tl_cuda

from sglang.srt.scale_seq.kernels.nibbles import dequantised, quarter
from sglang.srt.scale_seq.kernels.operands import Epilogue, Matrix
from sglang.srt.scale_seq.kernels.pdl import pdl_options, prefetch_rows

BLOCK = 128
_BLOCK, _WORDS = tl.constexpr(BLOCK), tl.constexpr(BLOCK // 4)
_DEQUANTISED_ROWS = 32


class Tiling(NamedTuple):
    rows: int
    weight_rows: int
    num_stages: int
    num_warps: int = 4
    by_slice: bool = False  # each warp sums blocks of its own, and not its own part of the tile
    depth: int = 1
    whole: bool = False


def pack(codes: torch.Tensor, zeros: torch.Tensor, scales: torch.Tensor) -> Matrix:
    """For a weight of `(code - zero) * scale`. The zeros and scales are [rows, groups]."""
    shifts = torch.arange(0, 16, 4, dtype=torch.int16, device=codes.device)[:, None]
    quarters = codes.to(torch.int16).unflatten(1, (-1, 4, BLOCK // 4))
    words = (quarters << shifts).sum(2, dtype=torch.int16).flatten(1)
    return Matrix(words, torch.stack([scales.T.bfloat16(), -128 - zeros.T.bfloat16()], -1))


@triton.jit(do_not_specialize=["num_rows"])
def _linear(
    inputs: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    num_rows: int,
    OUT_SIZE: tl.constexpr,
    IN_SIZE: tl.constexpr,
    GROUP: tl.constexpr,
    HALVES: tl.constexpr,
    ADD: tl.constexpr,
    ROWS: tl.constexpr,
    OUT: tl.constexpr,
    SLICES: tl.constexpr,
    DEPTH: tl.constexpr,
    WHOLE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, first_column = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * OUT
    lane, within = tl.arange(0, HALVES * OUT), tl.arange(0, _WORDS)
    weight_row = lane // OUT * OUT_SIZE + tl.minimum(first_column + lane % OUT, OUT_SIZE - 1)
    weight_rows = weight + weight_row * (IN_SIZE // 4)
    if PDL:
        prefetch_rows(weight_rows, IN_SIZE // 4, 8)
        tl_cuda.gdc_wait()

    if SLICES > 1:
        own = tl.arange(0, SLICES)[:, None, None]
        sums = tl.zeros((SLICES, HALVES * OUT, ROWS), tl.float32)
    else:
        own = 0
        sums = tl.zeros((HALVES * OUT, ROWS), tl.float32)
    words_at = weight_rows[:, None] + own * _WORDS + within[None, :]
    scales_at = scales + weight_row[:, None] + own * (_BLOCK // GROUP * HALVES * OUT_SIZE)
    rows_at = inputs + tl.minimum(row, num_rows - 1)[None, :] * IN_SIZE + own * _BLOCK
    for first in range(0, IN_SIZE // _BLOCK, SLICES * DEPTH):
        for deep in tl.static_range(DEPTH):
            block = first + deep * SLICES
            words = tl.load(words_at + block * _WORDS)
            if WHOLE:
                g = tl.load(scales_at + block * HALVES * OUT_SIZE)
                x = tl.load(rows_at + block * _BLOCK + tl.arange(0, _BLOCK)[:, None])
                sums = tl.dot(dequantised(words, g, True), x, sums)
            else:
                for index in tl.static_range(4):
                    if index * _WORDS % GROUP == 0:
                        group = block * (_BLOCK // GROUP) + index * _WORDS // GROUP
                        of_group = tl.load(scales_at + group * HALVES * OUT_SIZE)
                    x = tl.load(rows_at + block * _BLOCK + index * _WORDS + within[:, None])
                    sums = tl.dot(quarter(words, of_group, index, True), x, sums)
    if PDL:
        tl_cuda.gdc_launch_dependents()

    product = (tl.sum(sums, 0) if SLICES > 1 else sums).T
    if HALVES == 2:
        gate, up = product.reshape(ROWS, 2, OUT).permute(0, 2, 1).split()
        product = gate * tl.sigmoid(gate) * up
    column = first_column + tl.arange(0, OUT)[None, :]
    target = out + row[:, None] * OUT_SIZE + column
    exists = (row < num_rows)[:, None] & (column < OUT_SIZE)
    if ADD:
        product += tl.load(target, exists)
    tl.store(target, product, exists)


def multiply(
    inputs: Matrix, weight: Matrix, out: torch.Tensor, epilogue: Epilogue, tile: Tiling
) -> None:
    assert weight.scales is not None
    (num_rows, in_size), halves = inputs.values.shape, 2 if epilogue == "gated" else 1
    columns = tile.weight_rows // halves
    num_slices = math.gcd(tile.num_warps, in_size // BLOCK) if tile.by_slice else 1
    _linear[triton.cdiv(num_rows, tile.rows), triton.cdiv(out.shape[1], columns)](
        inputs.values,
        weight.values,
        weight.scales.view(torch.int32),
        out,
        num_rows,
        OUT_SIZE=out.shape[1],
        IN_SIZE=in_size,
        GROUP=in_size // len(weight.scales),
        HALVES=halves,
        ADD=epilogue == "added",
        ROWS=tile.rows,
        OUT=columns,
        SLICES=num_slices,
        DEPTH=tile.depth,
        WHOLE=tile.whole,
        num_warps=num_slices if tile.by_slice else tile.num_warps,
        num_stages=tile.num_stages,
        **pdl_options(out.device),
    )


@triton.jit
def _dequantise(
    weight: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    OUT_SIZE: tl.constexpr,
    IN_SIZE: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    block, row = tl.program_id(0), tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    within, row = tl.arange(0, _WORDS)[None, :], tl.minimum(row, OUT_SIZE - 1).to(tl.int64)
    words = tl.load(weight + row * (IN_SIZE // 4) + block * _WORDS + within)
    for index in tl.static_range(4):
        start = block * _BLOCK + index * _WORDS
        of_group = tl.load(scales + start // GROUP * OUT_SIZE + row)
        tl.store(out + row * IN_SIZE + start + within, quarter(words, of_group, index, True))


def dequantise(weight: Matrix, dtype: torch.dtype) -> Matrix:
    assert weight.scales is not None
    out_size, in_size = len(weight.values), 4 * weight.values.shape[1]
    out = weight.values.new_empty(out_size, in_size, dtype=dtype)
    _dequantise[in_size // BLOCK, triton.cdiv(out_size, _DEQUANTISED_ROWS)](
        weight.values,
        weight.scales.view(torch.int32),
        out,
        OUT_SIZE=out_size,
        IN_SIZE=in_size,
        GROUP=in_size // len(weight.scales),
        ROWS=_DEQUANTISED_ROWS,
    )
    return Matrix(out)

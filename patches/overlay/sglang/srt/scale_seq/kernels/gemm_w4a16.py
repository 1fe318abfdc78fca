"""A GEMM on 4-bit weights, which it unpacks in registers. It runs on any card from Ampere on.

A weight's `values` are [blocks, rows, words]: a row's block of 128 features is a vector of
`nibbles.py`, and a tile's words lie together. Its `scales` are [groups, rows, 2], and a weight is
`(128 + code + added) * scale`.

Narrow tiles would read the inputs more often than the weight. So where wide ones are too few for
the card, programs split the features, and the last of them to arrive adds up their sums.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra import cuda as tl_cuda

from sglang.srt.scale_seq.kernels.nibbles import halves, quarter
from sglang.srt.scale_seq.kernels.operands import Epilogue, Matrix
from sglang.srt.scale_seq.kernels.pdl import pdl_options

BLOCK = 128
_BLOCK, _WORDS = tl.constexpr(BLOCK), tl.constexpr(BLOCK // 4)
_DEQUANTISED_ROWS = 32
_PROGRAMS_AN_SM = 2
_MIN_SPLIT_BLOCKS = 4
_STAGES = 4


class Tiling(NamedTuple):
    rows: int
    weight_rows: int


def pack(codes: torch.Tensor, zeros: torch.Tensor, scales: torch.Tensor) -> Matrix:
    """For a weight of `(code - zero) * scale`. The zeros and scales are [rows, groups]."""
    shifts = torch.arange(0, 16, 4, dtype=torch.int16, device=codes.device)[:, None]
    quarters = codes.to(torch.int16).unflatten(1, (-1, 4, BLOCK // 4))
    words = (quarters << shifts).sum(2, dtype=torch.int16).transpose(0, 1).contiguous()
    return Matrix(words, torch.stack([scales.T.bfloat16(), -128 - zeros.T.bfloat16()], -1))


@triton.jit(do_not_specialize=["num_rows"])
def _linear(
    inputs: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    arrivals: tl.tensor,
    num_rows: int,
    OUT_SIZE: tl.constexpr,
    BLOCKS: tl.constexpr,
    GROUP: tl.constexpr,
    HALVES: tl.constexpr,
    ADD: tl.constexpr,
    ROWS: tl.constexpr,
    OUT: tl.constexpr,
    SPLITS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    WEIGHT_ROWS: tl.constexpr = HALVES * OUT_SIZE
    row, first_column = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * OUT
    lane, within, split = (
        tl.arange(0, HALVES * OUT)[:, None],
        tl.arange(0, _WORDS),
        tl.program_id(2),
    )
    weight_row = lane // OUT * OUT_SIZE + tl.minimum(first_column + lane % OUT, OUT_SIZE - 1)
    words_at = weight + weight_row * _WORDS + within[None, :]
    rows_at = inputs + tl.minimum(row, num_rows - 1)[None, :] * BLOCKS * _BLOCK + within[:, None]
    column = first_column + tl.arange(0, OUT)[None, :]
    target = out + row[:, None] * OUT_SIZE + column
    exists = (row < num_rows)[:, None] & (column < OUT_SIZE)
    if PDL:
        tl_cuda.gdc_wait()
    if ADD and ROWS <= 16:
        before = tl.load(target, exists)

    sums = tl.zeros((HALVES * OUT, ROWS), tl.float32)
    for block in range(split * BLOCKS // SPLITS, (split + 1) * BLOCKS // SPLITS):
        words = tl.load(words_at + block * WEIGHT_ROWS * _WORDS)
        for first in tl.static_range(0, 4, GROUP // _WORDS):
            group = block * (_BLOCK // GROUP) + first * _WORDS // GROUP
            pairs, of_group = (
                tl.load(scales + weight_row + group * WEIGHT_ROWS),
                tl.zeros_like(sums),
            )
            for index in tl.static_range(first, first + GROUP // _WORDS):
                x = tl.load(rows_at + block * _BLOCK + index * _WORDS)
                of_group = tl.dot(quarter(words, pairs, index, False), x, of_group)
            sums = tl.fma(of_group, halves(pairs)[0], sums)
    if PDL:
        tl_cuda.gdc_launch_dependents()

    if SPLITS > 1:
        SIZE: tl.constexpr = HALVES * OUT * ROWS
        tile = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
        sums_at = parts + tile * SPLITS * SIZE + lane * ROWS + tl.arange(0, ROWS)[None, :]
        tl.store(sums_at + split * SIZE, sums, cache_modifier=".cg")
        tl.debug_barrier()
        if tl.atomic_add(arrivals + tile, 1, sem="acq_rel") < SPLITS - 1:
            return
        tl.store(arrivals + tile, 0)
        sums = tl.zeros_like(sums)
        for other in tl.static_range(SPLITS):  # in one order, whichever came last
            sums += tl.load(sums_at + other * SIZE, cache_modifier=".cg")
    product = sums.T
    if HALVES == 2:
        gate, up = product.reshape(ROWS, 2, OUT).permute(0, 2, 1).split()
        product = gate * tl.sigmoid(gate) * up
    if ADD:
        product += before if ROWS <= 16 else tl.load(target, exists)
    tl.store(target, product, exists)


@functools.cache
def _arrivals(device: torch.device) -> torch.Tensor:
    """A counter for each program that the card runs at once. Each launch leaves them at 0."""
    is_card = device.type == "cuda"
    num_sms = torch.cuda.get_device_properties(device).multi_processor_count if is_card else 4
    return torch.zeros(_PROGRAMS_AN_SM * num_sms, dtype=torch.int32, device=device)


def multiply(
    inputs: Matrix, weight: Matrix, out: torch.Tensor, epilogue: Epilogue, tile: Tiling
) -> None:
    assert weight.scales is not None
    (num_rows, out_size), num_halves = out.shape, 2 if epilogue == "gated" else 1
    num_blocks, columns = len(weight.values), tile.weight_rows // num_halves
    grid = triton.cdiv(num_rows, tile.rows), triton.cdiv(out_size, columns)
    num_tiles, arrivals = grid[0] * grid[1], _arrivals(out.device)
    num_splits = max(min(len(arrivals) // num_tiles, num_blocks // _MIN_SPLIT_BLOCKS), 1)
    parts_size = (num_splits > 1) * num_splits * num_tiles * tile.rows * tile.weight_rows
    _linear[(*grid, num_splits)](
        inputs.values,
        weight.values,
        weight.scales.view(torch.int32),
        out,
        out.new_empty(parts_size, dtype=torch.float32),
        arrivals,
        num_rows,
        OUT_SIZE=out_size,
        BLOCKS=num_blocks,
        GROUP=num_blocks * BLOCK // len(weight.scales),
        HALVES=num_halves,
        ADD=epilogue == "added",
        ROWS=tile.rows,
        OUT=columns,
        SPLITS=num_splits,
        num_stages=_STAGES,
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
    words = tl.load(weight + (block * OUT_SIZE + row) * _WORDS + within)
    for index in tl.static_range(4):
        start = block * _BLOCK + index * _WORDS
        pairs = tl.load(scales + start // GROUP * OUT_SIZE + row)
        values = quarter(words, pairs, index, False) * halves(pairs)[0]
        tl.store(out + row * IN_SIZE + start + within, values)


def dequantise(weight: Matrix, dtype: torch.dtype) -> Matrix:
    assert weight.scales is not None
    num_blocks, out_size, _ = weight.values.shape
    out = weight.values.new_empty(out_size, num_blocks * BLOCK, dtype=dtype)
    _dequantise[num_blocks, triton.cdiv(out_size, _DEQUANTISED_ROWS)](
        weight.values,
        weight.scales.view(torch.int32),
        out,
        OUT_SIZE=out_size,
        IN_SIZE=out.shape[1],
        GROUP=out.shape[1] // len(weight.scales),
        ROWS=_DEQUANTISED_ROWS,
    )
    return Matrix(out)

"""The fastest GEMM on Hopper for each number of rows, as timed on the 8B shape.

Every row of an operand and of the result must be a whole number of 16 bytes.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import torch

from sglang.srt.scale_seq.kernels import gemm_persistent, gemm_small_m, gemm_tiled, gemm_w4a16
from sglang.srt.scale_seq.kernels.gemm_tiled import Tiling
from sglang.srt.scale_seq.kernels.operands import Epilogue, Matrix

_Gemm = Callable[[Matrix, Matrix, torch.Tensor, Epilogue], None]


def _cublas(inputs: Matrix, weight: Matrix, out: torch.Tensor, epilogue: Epilogue) -> None:
    if epilogue == "added":
        out.addmm_(inputs.values, weight.values.t())
    else:
        torch.mm(inputs.values, weight.values.t(), out=out)


def _tiled(tile: Tiling) -> _Gemm:
    return partial(gemm_tiled.multiply, tile=tile)


def _persistent(tile: Tiling) -> _Gemm:
    return partial(gemm_persistent.multiply, tile=tile)


# By the most rows that each serves. With few rows, wide tiles would leave SMs idle.
_Choices = dict[Epilogue, dict[float, _Gemm]]
_EITHER: _Choices = {
    "stored": {
        gemm_small_m.MAX_ROWS: gemm_small_m.multiply,
        32: _tiled(Tiling(32, 64, 256, num_stages=6, weight_first=True)),
        64: _tiled(Tiling(64, 64, 256, num_stages=6, weight_first=True)),
    },
    "gated": {
        gemm_small_m.MAX_ROWS: gemm_small_m.multiply,
        32: _tiled(Tiling(32, 64, 256, num_stages=3, weight_first=True)),
        64: _tiled(Tiling(64, 64, 256, num_stages=6)),
        128: _persistent(Tiling(128, 64, 128, num_stages=8, num_warps=8)),
        383: _persistent(Tiling(128, 128, 128, num_stages=6, num_warps=8)),
    },
    "added": {
        gemm_small_m.MAX_ROWS: gemm_small_m.multiply,
        32: _tiled(Tiling(32, 64, 256, num_stages=6, weight_first=True)),
        64: _tiled(Tiling(64, 32, 256, num_stages=8)),
    },
}
_LARGEST = _persistent(Tiling(128, 256, 128, num_stages=3, num_warps=8))
_PLAIN: _Choices = {
    "stored": _EITHER["stored"] | {math.inf: _cublas},
    "gated": _EITHER["gated"] | {math.inf: _LARGEST},
    "added": _EITHER["added"] | {math.inf: _cublas},
}
_FP8: _Choices = {
    "stored": {
        **_EITHER["stored"],
        128: _tiled(Tiling(128, 64, 128, num_stages=6)),
        256: _tiled(Tiling(128, 128, 128, num_stages=5, num_warps=8)),
        1024: _persistent(Tiling(128, 128, 128, num_stages=5, num_warps=8)),
        math.inf: _LARGEST,
    },
    "gated": {
        **_EITHER["gated"],
        math.inf: _persistent(Tiling(256, 128, 128, num_stages=4, num_warps=8)),
    },
    "added": {
        **_EITHER["added"],
        128: _tiled(Tiling(64, 64, 256, num_stages=6)),
        256: _tiled(Tiling(128, 64, 128, num_stages=6)),
        512: _persistent(Tiling(128, 128, 128, num_stages=5, num_warps=8)),
        math.inf: _LARGEST,
    },
}


def _dequantised(inputs: Matrix, weight: Matrix, out: torch.Tensor, epilogue: Epilogue) -> None:
    """With so many rows, a pass over the weight costs less than dequantising it for each tile."""
    multiply(inputs, gemm_w4a16.dequantise(weight, out.dtype), out, epilogue)


def _packed(rows: int, weight_rows: int) -> _Gemm:
    return partial(gemm_w4a16.multiply, tile=gemm_w4a16.Tiling(rows, weight_rows))


_FOUR_BITS = {
    8: _packed(8, 128),
    16: _packed(16, 128),
    32: _packed(32, 64),
    512: _packed(64, 128),
    math.inf: _dequantised,
}
_W4A16: _Choices = {"stored": _FOUR_BITS, "gated": _FOUR_BITS, "added": _FOUR_BITS}


def multiply(inputs: Matrix, weight: Matrix, out: torch.Tensor, epilogue: Epilogue) -> torch.Tensor:
    """Write `inputs @ weight.T` to `out`, in the way that `epilogue` says."""
    choices = (_PLAIN if weight.scales is None else _FP8 if weight.is_fp8 else _W4A16)[epilogue]
    gemm = next(gemm for most, gemm in choices.items() if len(out) <= most)
    gemm(inputs, weight, out, epilogue)
    return out

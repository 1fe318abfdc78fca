"""Picks a GEMM from the shape of the product and the card's number of SMs.

All but those on 4-bit weights are for Hopper. Every row of an operand and of the result must be a
whole number of 16 bytes.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from functools import partial

import torch

from sglang.srt.scale_seq.kernels import gemm_persistent, gemm_small_m, gemm_tiled, gemm_w4a16
from sglang.srt.scale_seq.kernels.gemm_tiled import Tiling
from sglang.srt.scale_seq.kernels.operands import Epilogue, Matrix, PartlyNormed, Successor

_Gemm = Callable[[Matrix, Matrix, torch.Tensor, Epilogue], None]

# From the narrowest on. The first whose tiles all run at once leaves the fewest SMs idle.
_TILES = (
    Tiling(64, 32, 256, num_stages=8),
    Tiling(64, 64, 256, num_stages=6),
    Tiling(128, 64, 128, num_stages=6),
    Tiling(128, 128, 128, num_stages=5, num_warps=8),
)
_MAX_FEATURES_AGAINST_CUBLAS = 2048  # with more, its clusters save more than our early start
_LARGE_TILE_COST = 5 / 3  # of a tile with twice the area of 128 x 128
# By the most rows that each serves.
_FOUR_BIT_TILES = {
    8: gemm_w4a16.Tiling(8, 128),
    16: gemm_w4a16.Tiling(16, 128),
    32: gemm_w4a16.Tiling(32, 64),
    512: gemm_w4a16.Tiling(64, 128),
}


def is_small(num_rows: int, weight: Matrix) -> bool:
    """Only such a product takes `PartlyNormed` rows and a `Successor`."""
    return num_rows <= gemm_small_m.MAX_ROWS and not weight.has_four_bits


def multiply(
    inputs: Matrix | PartlyNormed,
    weight: Matrix,
    out: torch.Tensor,
    epilogue: Epilogue,
    successor: Successor | None = None,
) -> torch.Tensor:
    """Write `inputs @ weight.T` to `out`, in the way that `epilogue` says."""
    if is_small(len(out), weight):
        gemm_small_m.multiply(inputs, weight, out, epilogue, successor)
        return out
    assert isinstance(inputs, Matrix) and successor is None
    if weight.has_four_bits:
        gemm = _for_four_bits(len(out))
    else:
        num_sms = torch.cuda.get_device_properties(out.device).multi_processor_count
        gemm = choose(len(out), *weight.values.shape, epilogue, weight.is_fp8, num_sms)
    gemm(inputs, weight, out, epilogue)
    return out


@functools.lru_cache(maxsize=1024)
def choose(
    rows: int, weight_rows: int, features: int, epilogue: Epilogue, is_fp8: bool, num_sms: int
) -> _Gemm:
    def waves(tile: Tiling) -> int:
        num_tiles = math.ceil(rows / tile.rows) * math.ceil(weight_rows / tile.weight_rows)
        return math.ceil(num_tiles / num_sms)

    is_gated = epilogue == "gated"
    if rows <= 32:
        return _tiled(Tiling(32, 64, 256, num_stages=3 if is_gated else 6, weight_first=True))
    if rows <= 64:
        if not is_gated and waves(_TILES[0]) == 1:
            return _tiled(_TILES[0])
        return _tiled(_TILES[1]._replace(weight_first=not is_gated))
    has_cublas = not (is_fp8 or is_gated)
    if has_cublas and features > _MAX_FEATURES_AGAINST_CUBLAS:
        return _cublas
    if tile := next((tile for tile in _TILES[is_gated:] if waves(tile) == 1), None):
        return _tiled(tile)
    if has_cublas:
        return _cublas
    if is_gated and rows <= 128:
        return _persistent(Tiling(128, 64, 128, num_stages=8, num_warps=8))
    square = Tiling(128, 128, 128, num_stages=6 if is_gated else 5, num_warps=8)
    large = Tiling(128, 256, 128, num_stages=3, num_warps=8)
    if is_gated and is_fp8:
        large = Tiling(256, 128, 128, num_stages=4, num_warps=8)
    return _persistent(square if waves(square) < _LARGE_TILE_COST * waves(large) else large)


def _for_four_bits(rows: int) -> _Gemm:
    tile = next((tile for most, tile in _FOUR_BIT_TILES.items() if rows <= most), None)
    return partial(gemm_w4a16.multiply, tile=tile) if tile else _dequantised


def _tiled(tile: Tiling) -> _Gemm:
    return partial(gemm_tiled.multiply, tile=tile)


def _persistent(tile: Tiling) -> _Gemm:
    return partial(gemm_persistent.multiply, tile=tile)


def _cublas(inputs: Matrix, weight: Matrix, out: torch.Tensor, epilogue: Epilogue) -> None:
    if epilogue == "added":
        out.addmm_(inputs.values, weight.values.t())
    else:
        torch.mm(inputs.values, weight.values.t(), out=out)


def _dequantised(inputs: Matrix, weight: Matrix, out: torch.Tensor, epilogue: Epilogue) -> None:
    """With so many rows, a pass over the weight costs less than dequantising it for each tile."""
    multiply(inputs, gemm_w4a16.dequantise(weight, out.dtype), out, epilogue)

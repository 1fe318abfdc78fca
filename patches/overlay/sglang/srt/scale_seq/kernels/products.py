"""The fastest product on Hopper for each number of rows, as timed on the 8B shape.

Every row of an operand and of the result must be a whole number of 16 bytes.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import torch

from sglang.srt.scale_seq.kernels import few_rows, many_rows, some_rows
from sglang.srt.scale_seq.kernels.operands import Ending, Matrix
from sglang.srt.scale_seq.kernels.some_rows import Tiling

_Product = Callable[[Matrix, Matrix, torch.Tensor, Ending], None]


def _cublas(inputs: Matrix, weight: Matrix, out: torch.Tensor, ending: Ending) -> None:
    if ending == "added":
        out.addmm_(inputs.values, weight.values.t())
    else:
        torch.mm(inputs.values, weight.values.t(), out=out)


def _some(tile: Tiling) -> _Product:
    return partial(some_rows.multiply, tile=tile)


def _many(tile: Tiling) -> _Product:
    return partial(many_rows.multiply, tile=tile)


# By the most rows that each serves. With few rows, wide tiles would leave processors idle.
_Choices = dict[Ending, dict[float, _Product]]
_EITHER: _Choices = {
    "stored": {
        few_rows.MAX_ROWS: few_rows.multiply,
        32: _some(Tiling(32, 64, 256, num_stages=6, weight_first=True)),
        64: _some(Tiling(64, 64, 256, num_stages=6, weight_first=True)),
    },
    "gated": {
        few_rows.MAX_ROWS: few_rows.multiply,
        32: _some(Tiling(32, 64, 256, num_stages=3, weight_first=True)),
        64: _some(Tiling(64, 64, 256, num_stages=6)),
        128: _many(Tiling(128, 64, 128, num_stages=8, num_warps=8)),
        383: _many(Tiling(128, 128, 128, num_stages=6, num_warps=8)),
    },
    "added": {
        few_rows.MAX_ROWS: few_rows.multiply,
        32: _some(Tiling(32, 64, 256, num_stages=6, weight_first=True)),
        64: _some(Tiling(64, 32, 256, num_stages=8)),
    },
}
_LARGEST = _many(Tiling(128, 256, 128, num_stages=3, num_warps=8))
_PLAIN: _Choices = {
    "stored": _EITHER["stored"] | {math.inf: _cublas},
    "gated": _EITHER["gated"] | {math.inf: _LARGEST},
    "added": _EITHER["added"] | {math.inf: _cublas},
}
_FP8: _Choices = {
    "stored": {
        **_EITHER["stored"],
        128: _some(Tiling(128, 64, 128, num_stages=6)),
        256: _some(Tiling(128, 128, 128, num_stages=5, num_warps=8)),
        1024: _many(Tiling(128, 128, 128, num_stages=5, num_warps=8)),
        math.inf: _LARGEST,
    },
    "gated": {
        **_EITHER["gated"],
        math.inf: _many(Tiling(256, 128, 128, num_stages=4, num_warps=8)),
    },
    "added": {
        **_EITHER["added"],
        128: _some(Tiling(64, 64, 256, num_stages=6)),
        256: _some(Tiling(128, 64, 128, num_stages=6)),
        512: _many(Tiling(128, 128, 128, num_stages=5, num_warps=8)),
        math.inf: _LARGEST,
    },
}


def multiply(inputs: Matrix, weight: Matrix, out: torch.Tensor, ending: Ending) -> torch.Tensor:
    """Write `inputs @ weight.T` to `out`, in the way that `ending` says."""
    choices = (_PLAIN if weight.scales is None else _FP8)[ending]
    product = next(product for most, product in choices.items() if len(out) <= most)
    product(inputs, weight, out, ending)
    return out

"""The faults that only a quantised checkpoint's tensors can have."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from .errors import BadCheckpoint
from .quantisation import FIELD, Quantisation
from .schemes import FLOATS
from .tensors import KV_SCALES

_WEIGHT_SCALES = ("weight_scale", "weight_scale_inv")


def check_scheme(quantisation: Quantisation | None, tensors: Mapping[str, Any]) -> None:
    """Names the cause where the tensors and config.json disagree on what is quantised."""
    schemes = quantisation.schemes if quantisation else {}
    for name, tensor in tensors.items():
        module, _, part = name.rpartition(".")
        if part == "weight" and module in schemes and tensor.get_dtype() in FLOATS:
            raise BadCheckpoint(
                f"{name} is {tensor.get_dtype()}, but {FIELD} in config.json calls for "
                f"{schemes[module]}; add {module} to its list of skipped modules, or save the "
                "model compressed"
            )
        if part in _WEIGHT_SCALES and "embed_tokens" in module:
            raise BadCheckpoint(
                f"{module} is quantised, and an embedding table must stay plain; quantise again "
                'with "re:.*embed_tokens.*" in the ignore list, which covers all n tables'
            )
        if part in _WEIGHT_SCALES and module not in schemes:
            raise BadCheckpoint(
                f"{name} has no place in this model, since config.json leaves {module} "
                f"unquantised; restore its {FIELD}. Only linear layers may be quantised"
            )
        if part in KV_SCALES and not (quantisation and quantisation.has_kv_scales):
            raise BadCheckpoint(
                f"{name} would go unused, since config.json has no {FIELD}.kv_cache_scheme in the "
                "compressed-tensors format; restore that, or remove the scale"
            )


def check_scales(tensors: Mapping[str, Any]) -> None:
    """A weight's scale may be negative, or 0 for a row of zeros. K and V are divided by theirs."""
    for name, tensor in tensors.items():
        part = name.rpartition(".")[2]
        if part not in (*_WEIGHT_SCALES, *KV_SCALES):
            continue
        scales = tensor[...]
        is_finite = (abs(scales) < math.inf).all()
        if not (is_finite and (scales > 0 if part in KV_SCALES else scales != 0).any()):
            fault = "is not positive" if is_finite else "holds NaN or infinity"
            raise BadCheckpoint(
                f"{name} {fault}, as when calibration has not reached it; quantise the model again"
            )

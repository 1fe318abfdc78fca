"""How a launch serves a quantised checkpoint. The server follows this, and `doctor` foresees it."""

from __future__ import annotations

from .config import Config, quantisation_of
from .errors import BadCheckpoint
from .quantisation import FUSED
from .schemes import BLOCK, CHANNEL, TENSOR, Scheme
from .tensors import tensor_shapes

_RELEASES = ("0.5.17", "1.0.1")
_UNTESTED_RELEASES = ("0.5.18", "0.5.19", "0.5.20", "0.5.21", "0.5.22", "0.5.23")


def check_launch(config: Config, flag: str | None, release: str | None) -> None:
    """`flag` is the value of `--quantization`, and `release` is sglang's, where that is known."""
    quantisation = quantisation_of(config)
    if quantisation is None:
        if flag == "compressed-tensors":
            raise BadCheckpoint(
                f"--quantization {flag} needs a checkpoint with a quantization_config; launch "
                "without it, or use fp8 to quantise while loading"
            )
    elif release in _UNTESTED_RELEASES:
        raise BadCheckpoint(
            f"a quantised checkpoint is not supported on sglang {release}; "
            f"use {' or '.join(_RELEASES)}"
        )
    elif flag not in (None, quantisation.method):
        raise BadCheckpoint(
            f"--quantization {flag} does not fit a checkpoint that is quantised already "
            f"({quantisation.method}); launch without it"
        )


def gpu_schemes(config: Config, tp_size: int) -> dict[str, Scheme]:
    """The modules that stay quantised on a GPU, each with the scheme that its kernel takes.

    The others are dequantised as they load: the head, a module that is fused with one of another
    scheme, and one whose share of a rank is no whole number of the kernel's tiles.
    """
    quantisation = quantisation_of(config)
    stored, shapes = quantisation.schemes if quantisation else {}, tensor_shapes(config)

    def kernel_scheme(module: str) -> Scheme | None:
        if (scheme := stored.get(module)) is None:
            return None
        rows, columns = shapes[f"{module}.weight"]
        if module.endswith(("o_proj", "down_proj")):
            columns //= tp_size
        elif module.endswith(("k_proj", "v_proj")):
            rows //= min(tp_size, config.num_key_value_heads)
        else:
            rows //= tp_size
        tile = (64, 128) if scheme.bits == 4 else BLOCK if scheme.span == BLOCK else (16, 16)
        if rows % tile[0] or columns % tile[1]:
            return None
        # sglang would round a fused module's tensors again, to the largest of their scales.
        return Scheme(scheme.bits, CHANNEL if scheme.span == TENSOR else scheme.span)

    served: dict[str, Scheme] = {}
    for index in range(config.num_hidden_layers):
        for parts in FUSED:
            modules = [f"model.layers.{index}.{name}" for name in parts]
            first, *others = map(kernel_scheme, modules)
            if first and all(other == first for other in others):
                served |= dict.fromkeys(modules, first)
    return served

"""How a launch serves a quantised checkpoint. The server follows this, and `doctor` foresees it."""

from __future__ import annotations

from ..cards import Card
from ..features import DISAGGREGATION, FLASHINFER, Launch
from .config import Config, quantisation_of
from .errors import BadCheckpoint
from .quantisation import FUSED
from .schemes import BLOCK, CHANNEL, TENSOR, Scheme
from .tensors import tensor_shapes

_MARLIN_TILE, _W4A16_TILE = (64, 128), (16, 128)
UNUSED_KV_SCALES = (
    "this launch cannot have fp8_e4m3 KV, so K and V stay unquantised and need none of the "
    "checkpoint's KV scales"
)


def uses_kv_scales(launch: Launch, card: Card | None) -> bool:
    """Whether a checkpoint's KV scales get, by default, the pool that they were calibrated for."""
    is_excluded = FLASHINFER.is_on(launch) or DISAGGREGATION.is_on(launch)
    return bool(card and card.runs_e4m3(launch.flag("attention_backend")) and not is_excluded)


def check_launch(config: Config, flag: str | None) -> None:
    """`flag` is the value of `--quantization`."""
    quantisation = quantisation_of(config)
    if quantisation is None:
        if flag == "compressed-tensors":
            raise BadCheckpoint(
                f"--quantization {flag} needs a checkpoint with a quantization_config; launch "
                "without it, or use fp8 to quantise while loading"
            )
    elif flag not in (None, quantisation.method):
        raise BadCheckpoint(
            f"--quantization {flag} does not fit a checkpoint that is quantised already "
            f"({quantisation.method}); launch without it"
        )


def fp8_at_load(config: Config, tp_size: int, card: Card) -> dict[str, Scheme]:
    """The modules that `--quantization fp8` quantises. The others stay in bfloat16."""
    modules = (name.removesuffix(".weight") for name in tensor_shapes(config))
    return _with_kernels(config, dict.fromkeys(modules, Scheme(8, CHANNEL)), tp_size, card)


def gpu_schemes(config: Config, tp_size: int, card: Card) -> dict[str, Scheme]:
    """The modules that stay quantised on a GPU, each with the scheme that its kernel takes.

    The others are dequantised as they load: the head, a module that is fused with one of another
    scheme, and one whose share of a rank is no whole number of the kernel's tiles.
    """
    quantisation = quantisation_of(config)
    return _with_kernels(config, quantisation.schemes if quantisation else {}, tp_size, card)


def _with_kernels(
    config: Config, stored: dict[str, Scheme], tp_size: int, card: Card
) -> dict[str, Scheme]:
    shapes = tensor_shapes(config)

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
        # sglang would round a fused module's tensors again, to the largest of their scales.
        span, tile = CHANNEL if scheme.span == TENSOR else scheme.span, (16, 16)
        if scheme.bits == 4:
            span, tile = (1, span[1] or _W4A16_TILE[1]), _W4A16_TILE
        elif not card.has_fp8:
            # Some releases permute the bias for FP8 Marlin, and then add it outside the kernel.
            if f"{module}.bias" in shapes:
                return None
            tile = _MARLIN_TILE
        tile = BLOCK if span == BLOCK else tile
        return None if rows % tile[0] or columns % tile[1] else Scheme(scheme.bits, span)

    served: dict[str, Scheme] = {}
    for index in range(config.num_hidden_layers):
        for parts in FUSED:
            modules = [f"model.layers.{index}.{name}" for name in parts]
            first, *others = map(kernel_scheme, modules)
            if first and all(other == first for other in others):
                served |= dict.fromkeys(modules, first)
    return served

"""What `quantization_config` means: which modules are quantised, and how.

The lists are resolved here, against the names in the checkpoint. sglang's own reading differs by
release, and knows only its fused modules.
"""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from . import values
from .errors import BadCheckpoint
from .schemes import BLOCK, CHANNEL, TENSOR, Scheme
from .values import OBJECT, TEXT, Fields, shown

FIELD = "quantization_config"
HEAD_MODULE = "lm_head"
# A layer's projections, grouped as the server fuses them.
FUSED = (
    ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    ("self_attn.o_proj",),
    ("mlp.gate_proj", "mlp.up_proj"),
    ("mlp.down_proj",),
)
_NAMES = values.list_of(TEXT, "a list of names")
_EMPTY: tuple[Any, ...] = (None, {})
_WAY_OUT = "quantise the model as FP8_DYNAMIC, FP8_BLOCK, FP8 or W4A16 with llm-compressor"
# What compressed-tensors takes for an argument that is left out.
_DEFAULTS = {"num_bits": 8, "type": "int", "symmetric": True, "dynamic": False}
_FP8: dict[str, tuple[Any, ...]] = {"num_bits": (8,), "type": ("float",), "symmetric": (True,)}


class Quantisation(NamedTuple):
    method: str  # as `--quantization` spells it
    schemes: dict[str, Scheme]  # by module. A skipped one is absent.
    has_kv_scales: bool = False


class _Section:
    """An object within config.json, which knows its place for the messages."""

    def __init__(self, path: str, fields: Any, defaults: Fields | None = None) -> None:
        given = OBJECT.check(path, fields)
        self.path = path
        self.fields = {**(defaults or {}), **{k: v for k, v in given.items() if v is not None}}

    def part(self, name: str, defaults: Fields | None = None) -> _Section:
        return _Section(f"{self.path}.{name}", self.fields.get(name), defaults)

    def names(self, name: str) -> list[str]:
        return _NAMES.check(f"{self.path}.{name}", self.fields.get(name, []))

    def among(self, name: str, choices: Sequence[Any], way_out: str = _WAY_OUT) -> Any:
        if (value := self.fields.get(name)) not in choices:
            served = " or ".join(json.dumps(choice) for choice in choices if choice != {})
            raise BadCheckpoint(
                f"{self.path}.{name} is {shown(value)} in config.json, which is not supported "
                f"(only {served} is); {way_out}"
            )
        return value

    def require(self, **choices: Sequence[Any]) -> None:
        for name, allowed in choices.items():
            self.among(name, allowed)


def read_quantisation(fields: Any, num_layers: int, has_own_head: bool) -> Quantisation:
    """`fields` is the value of `quantization_config`."""
    section = _Section(FIELD, fields)
    modules = [
        f"model.layers.{index}.{name}"
        for index in range(num_layers)
        for parts in FUSED
        for name in parts
    ]
    if section.among("quant_method", ("fp8", "compressed-tensors")) == "fp8":
        return _read_fp8(section, modules)
    return _read_compressed(section, modules + [HEAD_MODULE] * has_own_head)


def _read_fp8(section: _Section, modules: list[str]) -> Quantisation:
    section.require(fmt=("e4m3", None), scale_fmt=("float", None), kv_cache_scheme=_EMPTY)
    if section.among("weight_block_size", (list(BLOCK), None)):
        section.require(activation_scheme=("dynamic", None))
        scheme = Scheme(8, BLOCK, "weight_scale_inv")
    else:
        is_static = section.among("activation_scheme", ("static", "dynamic", None)) == "static"
        scheme = Scheme(8, TENSOR, has_input_scale=is_static)
    skipped = [  # an entry stands for whole parts of a name, and may be a pattern
        _compile(rf"(^|\.)(?:{entry})(\.|$)", entry)
        for name in ("modules_to_not_convert", "ignored_layers")
        for entry in section.names(name)
    ]
    kept = [name for name in modules if not any(entry.search(name) for entry in skipped)]
    return Quantisation("fp8", dict.fromkeys(kept, scheme))


def _read_compressed(section: _Section, modules: list[str]) -> Quantisation:
    section.require(transform_config=_EMPTY)
    if section.fields.get("sparsity_config"):  # a dense file holds any zeros as they are
        section.part("sparsity_config").among("format", ("dense",), "save it with dense weights")
    groups = section.part("config_groups") if "config_groups" in section.fields else None
    by_target: dict[str, Scheme] = {}
    if groups and groups.fields:
        section.among("quantization_status", ("compressed", None), "save with save_compressed=True")
        for name in groups.fields:
            group = groups.part(name, {"format": section.fields.get("format")})
            by_target |= dict.fromkeys(group.names("targets"), _read_group(group))
    if has_kv_scales := section.fields.get("kv_cache_scheme") not in _EMPTY:
        kv = section.part("kv_cache_scheme", {**_DEFAULTS, "strategy": "tensor"})
        kv.require(**_FP8, strategy=("tensor",), dynamic=(False,))
    # As in compressed-tensors, a name goes before a pattern, and a pattern before the class.
    targets = sorted(by_target, key=lambda entry: (entry == "Linear", "re:" in entry, entry))
    ignored, schemes = section.names("ignore"), {}
    for module in modules:
        target = next((entry for entry in targets if _matches(entry, module)), None)
        if target and not any(_matches(entry, module) for entry in ignored):
            schemes[module] = by_target[target]
    return Quantisation("compressed-tensors", schemes, has_kv_scales)


def _read_group(group: _Section) -> Scheme:
    if "weights" not in group.fields:
        raise BadCheckpoint(
            f"{group.path} quantises no weights, and scales for activations alone are not "
            f"supported; {_WAY_OUT}, and ask for KV scales with kv_cache_scheme"
        )
    weights = group.part("weights", _DEFAULTS)
    weights.require(dynamic=(False,))
    weights.among(  # any other order needs an index of each column's group
        "actorder", (None, False, "weight", "static"), 'quantise with actorder="static"'
    )
    group.require(output_activations=_EMPTY)
    if weights.among("type", ("float", "int")) == "int":
        weights.require(num_bits=(4,))
        group.require(input_activations=_EMPTY, format=("pack-quantized",))
        has_zeros = not weights.among("symmetric", (True, False))
        if weights.among("strategy", ("group", "channel")) == "channel":
            return Scheme(4, CHANNEL, has_zeros=has_zeros)
        return Scheme(4, (1, int(weights.among("group_size", (32, 64, 128)))), has_zeros=has_zeros)
    spans = {"channel": CHANNEL, "block": BLOCK, "tensor": TENSOR}
    weights.require(**_FP8)
    span = spans[weights.among("strategy", list(spans))]
    if span == BLOCK:
        weights.require(block_structure=(list(BLOCK), "128x128"))
    if not group.fields.get("input_activations"):
        raise BadCheckpoint(
            f"{group.path} has FP8 weights and no input_activations (W8A16), which is not "
            f"supported; {_WAY_OUT}"
        )
    inputs = group.part("input_activations", _DEFAULTS)
    inputs.require(**_FP8)
    if is_static := not inputs.among("dynamic", (True, False)):
        inputs.require(strategy=("tensor",))
    group.require(format=("float-quantized", "naive-quantized"))
    return Scheme(8, span, has_input_scale=is_static)


def _matches(entry: str, module: str) -> bool:
    if entry.startswith("re:"):
        return bool(_compile(entry.removeprefix("re:"), entry).match(module))
    return entry in (module, "Linear")


def _compile(pattern: str, entry: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise BadCheckpoint(
            f"{shown(entry)} in {FIELD} of config.json is no regular expression ({error.msg}); "
            "correct it, or name the modules"
        ) from None

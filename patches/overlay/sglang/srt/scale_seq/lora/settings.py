"""What an `adapter_config.json` says, as PEFT reads it."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any

from sglang.srt.scale_seq.rules.checkpoint import BadCheckpoint
from sglang.srt.scale_seq.rules.checkpoint.values import (
    FLAG,
    INTEGER,
    NUMBER,
    SIZE,
    TEXT,
    Kind,
    list_of,
    shown,
)

CONFIG_FILE = "adapter_config.json"
MERGE = "merge it with merge_and_unload() and serve that checkpoint"


def _one_or_more(kind: Kind, wanted: str) -> Kind:
    return Kind(wanted, lambda value: kind.fits(value) or list_of(kind, "").fits(value)).or_null()


def _by_pattern(kind: Kind) -> Kind:
    return Kind(
        f"an object that gives each pattern {kind.wanted}",
        lambda value: type(value) is dict and all(map(kind.fits, value.values())),
    ).or_null()


_NAMES = _one_or_more(TEXT, "a list of names, or a regular expression")
_READ = {
    "r": SIZE,
    "lora_alpha": NUMBER,
    "use_rslora": FLAG.or_null(),
    "rank_pattern": _by_pattern(SIZE),
    "alpha_pattern": _by_pattern(NUMBER),
    "target_modules": _NAMES,
    "exclude_modules": _NAMES,
    "layers_to_transform": _one_or_more(INTEGER, "a layer's number, or a list of them"),
}
# These change more than a projection's weights. So do the variants: use_dora, arrow_config, ...
_BEYOND_PROJECTIONS = """
modules_to_save trainable_token_indices lora_bias layer_replication target_parameters
alora_invocation_tokens
"""
_ONLY_FOR_TRAINING = """
astra_config corda_config eva_config loftq_config lora_ga_config megatron_config runtime_config
monteclora_config velora_config use_qalora
"""
_STARTS_THAT_KEEP_THE_BASE = (
    "none",
    "true",
    "false",
    "gaussian",
    "eva",
    "orthogonal",
    "mica",
    "nora",
)
_DEFAULTS = {"r": 8, "lora_alpha": 8}


class Settings:
    """Raises `BadCheckpoint` unless the adapter only adds B·A, scaled, to some projections."""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self._fields: dict[str, Any] = {  # a trainer in Python may hand over sets
            name: list(value) if isinstance(value, set | tuple) else value
            for name, value in {**_DEFAULTS, **fields}.items()
        }
        _refuse_variants(self._fields)
        for name, kind in _READ.items():
            if not kind.fits(value := self._fields.get(name)):
                raise BadCheckpoint(
                    f"{name} is {shown(value)} in {CONFIG_FILE}; set it to {kind.wanted}"
                )

    def targets(self, module: str, layer: int) -> bool | None:
        """Whether `module`, such as model.layers.0.mlp.up_proj, is adapted. None if left open."""
        wanted, layers = self._fields.get("target_modules"), self._fields.get("layers_to_transform")
        if _names(self._fields.get("exclude_modules") or [], module):
            return False
        if not wanted:
            return None
        if isinstance(wanted, list) and module in wanted:
            return True
        if layers not in (None, []) and layer not in (layers if type(layers) is list else [layers]):
            return False
        return wanted in ("all-linear", "all", ["all-linear"], ["all"]) or _names(wanted, module)

    def rank(self, module: str) -> int:
        return int(self._of(module, "rank_pattern", "r"))

    def scale(self, module: str) -> float:
        rank, alpha = self.rank(module), self._of(module, "alpha_pattern", "lora_alpha")
        return alpha / (math.sqrt(rank) if self._fields.get("use_rslora") else rank)

    def _of(self, module: str, patterns: str, default: str) -> float:
        for pattern, value in (self._fields.get(patterns) or {}).items():
            if _matches(rf"(.*\.)?({pattern})", module):
                return float(value)
        return float(self._fields[default])


def _refuse_variants(fields: Mapping[str, Any]) -> None:
    if (kind := fields.get("peft_type") or "LORA") not in ("LORA", "lora"):
        raise BadCheckpoint(f"peft_type is {shown(kind)}, and only LORA is supported; {MERGE}")
    for name, value in fields.items():
        is_variant = name.startswith("use_") or name.endswith("_config")
        changes_more = is_variant or name in _BEYOND_PROJECTIONS.split()
        if value and changes_more and name not in (*_READ, *_ONLY_FOR_TRAINING.split()):
            raise BadCheckpoint(f"{name} is {shown(value)}, which is not supported; {MERGE}")
    if str(start := fields.get("init_lora_weights")).lower() not in _STARTS_THAT_KEEP_THE_BASE:
        raise BadCheckpoint(
            f"init_lora_weights is {shown(start)}, so it may belong to changed base weights; save "
            f"it with path_initial_model_for_weight_conversion, or {MERGE}"
        )


def _names(given: str | list[str], module: str) -> bool:
    if isinstance(given, str):
        return _matches(given, module)
    return any(f".{module}".endswith(f".{name}") for name in given)


def _matches(pattern: str, module: str) -> bool:
    try:
        return bool(re.fullmatch(pattern, module))
    except re.error as error:
        raise BadCheckpoint(
            f"{shown(pattern)}, from {CONFIG_FILE}, is no regular expression ({error}); correct it"
        ) from None

"""Gives each linear layer the method that the checkpoint's scheme calls for."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from sglang.srt.layers.quantization import get_quantization_config
from sglang.srt.layers.quantization.base_config import QuantizationConfig, QuantizeMethodBase
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
from sglang.srt.runtime_context import get_model, get_parallel
from sglang.srt.scale_seq.model.quantised.w4a16 import W4A16Method
from sglang.srt.scale_seq.rules import checkpoint
from sglang.srt.scale_seq.rules.cards import Card
from sglang.srt.scale_seq.rules.checkpoint import Scheme
from sglang.srt.utils import is_cpu

if TYPE_CHECKING:
    from sglang.srt.configs.model_config import ModelConfig


class CheckpointMethods(QuantizationConfig):
    """A model's `quant_config`. Its `schemes` are those of the modules that stay quantised."""

    def __init__(self, config: checkpoint.Config, stored: checkpoint.Quantisation) -> None:
        super().__init__()
        self.stored = stored
        self.schemes = {} if is_cpu() else checkpoint.gpu_schemes(config, *_where())
        self.scales_kv = stored.has_kv_scales and get_model().kv_cache_dtype.startswith("fp8")

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> QuantizeMethodBase:
        if (scheme := self.schemes.get(_first_part(prefix))) is None:
            return UnquantizedLinearMethod()
        if scheme.bits == 4:
            return W4A16Method(scheme)
        return _sglang_config(scheme).get_quant_method(layer, prefix)

    def get_name(self) -> str:
        return "scale_seq_checkpoint"

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float32]

    def get_scaled_act_names(self) -> list[str]:
        return []

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> QuantizationConfig:
        raise NotImplementedError("it is built from the model's config, by `choose`")


def choose(proceed: Callable[[], Any], model_config: ModelConfig) -> QuantizationConfig | None:
    config = model_config.hf_config
    stored = checkpoint.quantisation_of(config)
    return CheckpointMethods(config, stored) if stored else proceed()


def by_module(
    config: Any, quant_config: QuantizationConfig | None
) -> Callable[[str], QuantizationConfig | None]:
    """Each linear layer's `quant_config`. `--quantization fp8` skips what no kernel here takes."""
    if quant_config is None or isinstance(quant_config, CheckpointMethods):
        return lambda _: quant_config
    modules = checkpoint.fp8_at_load(config, *_where())
    return lambda prefix: quant_config if _first_part(prefix) in modules else None


def _where() -> tuple[int, Card]:
    return get_parallel().tp_size, Card(torch.cuda.get_device_capability())


def _first_part(prefix: str) -> str:
    return prefix.replace("qkv_proj", "q_proj").replace("gate_up_proj", "gate_proj")


def scale_name(scheme: Scheme) -> str:
    """Of the parameter in which sglang's method keeps the scales."""
    return "weight_scale_inv" if scheme.span == checkpoint.BLOCK else "weight_scale"


@functools.cache
def _sglang_config(scheme: Scheme) -> QuantizationConfig:
    """One that applies an FP8 scheme to any layer. The inputs get their scales as they pass."""
    if scheme.span == checkpoint.BLOCK:
        fields: dict[str, Any] = {
            "activation_scheme": "dynamic",
            "weight_block_size": list(scheme.span),
        }
        config = get_quantization_config("fp8").from_config({"quant_method": "fp8", **fields})
        config.ignored_layers = []  # it would add SGLANG_FP8_IGNORED_LAYERS
        return config
    fp8 = {"num_bits": 8, "type": "float"}
    group = {
        "targets": ["Linear"],
        "weights": {**fp8, "strategy": "channel"},
        "input_activations": {**fp8, "strategy": "token", "dynamic": True},
    }
    fields = {"format": "float-quantized", "config_groups": {"all": group}}
    return get_quantization_config("compressed-tensors").from_config(fields)

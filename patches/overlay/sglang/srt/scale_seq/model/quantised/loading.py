"""Turns a quantised checkpoint's tensors into those that the model's parameters take."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from sglang.srt.scale_seq.model.quantised.methods import CheckpointMethods, scale_name
from sglang.srt.scale_seq.model.quantised.w4a16 import repack
from sglang.srt.scale_seq.rules import checkpoint
from sglang.srt.scale_seq.rules.checkpoint import Scheme

logger = logging.getLogger(__name__)

Tensors = Iterable[tuple[str, torch.Tensor]]


def as_parameters(model: Any, tensors: Tensors) -> Iterator[tuple[str, torch.Tensor]]:
    """The rules have judged the tensors. They may come in any order, and from any shard."""
    methods = model.quant_config
    if not isinstance(methods, CheckpointMethods):
        yield from tensors
        return
    if dequantised := [name for name in methods.stored.schemes if name not in methods.schemes]:
        logger.warning(
            "Hidden Decoding: dequantising %d of %d modules that no kernel here takes, such as %s.",
            *(len(dequantised), len(methods.stored.schemes), dequantised[0]),
        )
    shapes, device = checkpoint.tensor_shapes(model.config), next(model.parameters()).device
    waiting: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
    for name, tensor in tensors:
        module, _, part = name.rpartition(".")
        stored, served = methods.stored.schemes.get(module), methods.schemes.get(module)
        if part in checkpoint.KV_SCALES:
            if methods.scales_kv:
                _set_kv_scale(model, module, checkpoint.KV_SCALES.index(part), tensor)
        elif stored is None or part == "bias":
            yield name, tensor
        elif part in stored.part_names:
            waiting[module][part] = tensor
            if len(waiting[module]) == len(stored.part_names):
                shape = shapes[f"{module}.weight"]
                made = _convert(waiting.pop(module), stored, served, shape, device)
                yield from ((f"{module}.{key}", value) for key, value in made.items())


def _convert(
    parts: dict[str, torch.Tensor],
    stored: Scheme,
    served: Scheme | None,
    shape: tuple[int, ...],
    device: torch.device,
) -> dict[str, torch.Tensor]:
    if served is None:
        return {"weight": stored.dequantise(parts, shape[1])}
    if served.bits == 4:
        on_device = {name: tensor.to(device) for name, tensor in parts.items()}
        return repack(on_device, stored, served, shape[1])
    scales = parts[stored.scale_name]
    if stored.span != served.span:  # a tensor's one scale, for each of its channels
        scales = scales.expand(shape[0], 1)
    return {"weight": parts[stored.codes_name], scale_name(served): scales}


def _set_kv_scale(model: Any, module: str, place: int, scale: torch.Tensor) -> None:
    attention = dict(model.named_modules()).get(module)
    if attention is None:  # it is another pipeline stage's
        return
    if attention.attn.kv_scales is None:
        attention.attn.kv_scales = attention.q_norm.weight.new_ones(2, dtype=torch.float32)
    attention.attn.kv_scales[place] = scale.item()

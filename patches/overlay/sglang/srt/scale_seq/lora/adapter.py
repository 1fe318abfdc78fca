"""An adapter, judged whole and then cut to what one rank multiplies by."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from sglang.srt.scale_seq.lora.settings import CONFIG_FILE, MERGE, Settings
from sglang.srt.scale_seq.model.layout import FUSED, Layout
from sglang.srt.scale_seq.rules.checkpoint import BadCheckpoint

_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+\.lora_[AB])(?:\.default)?\.weight")
_ONLY_FOR_TRAINING = re.compile(r"\.lora_(velora_embed|monteclora_sampler)\b")


class Factors(NamedTuple):
    """Of one fused projection, in host memory. What is not adapted, or has a lower rank, is 0."""

    a: torch.Tensor  # [layers, parts, rank, in]
    b: torch.Tensor  # [layers, rank, out], scaled

    @property
    def rank(self) -> int:
        return int(self.b.shape[1])


Adapter = dict[str, Factors]


def assemble(settings: Settings, tensors: Any, layout: Layout, dtype: torch.dtype) -> Adapter:
    """Raise `BadCheckpoint` unless `tensors` are exactly those that `settings` call for."""
    left = _by_module(tensors)
    if not left:
        raise BadCheckpoint("it holds no lora_A or lora_B; save it again")
    root = "" if all(name.startswith("layers.") for name in left) else "model."  # AutoModel: none
    found: dict[str, dict[tuple[int, int], tuple[torch.Tensor, torch.Tensor]]] = {}
    for fused, parts in FUSED.items():
        for layer in range(layout.num_layers):
            for place, part in enumerate(parts):
                module = f"{root}layers.{layer}.{part}"
                wanted = settings.targets(module, layer)
                if wanted or (wanted is None and f"{module}.lora_A" in left):
                    inputs, outputs = layout.inputs[fused], layout.outputs[fused][place]
                    rank, scale = settings.rank(module), settings.scale(module)
                    a = _take(left, f"{module}.lora_A", (rank, inputs.total), 1.0, dtype)
                    b = _take(left, f"{module}.lora_B", (outputs.total, rank), scale, dtype)
                    pair = a[:, inputs.held], b[outputs.held]
                    found.setdefault(fused, {})[layer, place] = pair
    if left:
        raise BadCheckpoint(
            f"{min(left)} is not on a projection that both the model has and {CONFIG_FILE} "
            f"targets; use the model that it was trained on, or {MERGE}"
        )
    return {fused: _stacked(pairs, layout, fused, dtype) for fused, pairs in found.items()}


def _by_module(tensors: Any) -> dict[str, Any]:
    """Under names such as model.layers.0.mlp.up_proj.lora_A."""
    if not (isinstance(tensors, Mapping) and tensors):
        raise BadCheckpoint("it holds no named tensors; save it again, with its weights gathered")
    named = {}
    for name, tensor in tensors.items():
        if _ONLY_FOR_TRAINING.search(str(name)):
            continue
        match = _FACTOR.fullmatch(str(name))
        if match is None:
            raise BadCheckpoint(f"{name} is not the lora_A or lora_B of a projection; {MERGE}")
        if match[1] in named:
            raise BadCheckpoint(f"{match[1]} is given twice; keep the one that you mean")
        named[match[1]] = tensor
    return named


def _take(
    left: dict[str, Any], name: str, shape: tuple[int, int], scale: float, dtype: torch.dtype
) -> torch.Tensor:
    tensor = left.pop(name, None)
    if tensor is None:
        raise BadCheckpoint(
            f"{name} is missing, though {CONFIG_FILE} targets it; restore it, or correct "
            "target_modules"
        )
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
        raise BadCheckpoint(f"{name} is no whole, dense tensor; gather it first")
    if tensor.shape != shape:
        raise BadCheckpoint(
            f"{name} has shape {list(tensor.shape)}, but the model and {CONFIG_FILE} call for "
            f"{list(shape)}; use the model that it was trained on, or correct r"
        )
    if tensor.dtype not in (torch.float64, torch.float32, torch.float16, torch.bfloat16):
        raise BadCheckpoint(f"{name} is {tensor.dtype}; save it as float32, float16 or bfloat16")
    scaled = (tensor.detach().to("cpu", torch.float32) * scale).to(dtype)
    if not scaled.isfinite().all():
        raise BadCheckpoint(f"{name} holds NaN or infinity; use an earlier step of the training")
    return scaled


def _stacked(
    pairs: dict[tuple[int, int], tuple[torch.Tensor, torch.Tensor]],
    layout: Layout,
    fused: str,
    dtype: torch.dtype,
) -> Factors:
    widths, rank = layout.widths(fused), max(len(a) for a, _ in pairs.values())
    options: dict[str, Any] = {"dtype": dtype, "device": "cpu"}
    factors = Factors(
        torch.zeros(layout.num_layers, len(widths), rank, layout.inputs[fused].size, **options),
        torch.zeros(layout.num_layers, rank, sum(widths), **options),
    )
    for (layer, place), (a, b) in pairs.items():
        factors.a[layer, place, : len(a)] = a
        factors.b[layer, : len(a)].split(widths, 1)[place].copy_(b.T)
    return factors


def check_fits(adapter: Adapter, max_rank: int | None, targets: set[str] | None) -> None:
    """Against the room that a server has made. None is no limit."""
    rank = max(factors.rank for factors in adapter.values())
    if max_rank is not None and rank > max_rank:
        raise BadCheckpoint(
            f"it has rank {rank}, and this server has room for {max_rank}; "
            f"launch with --max-lora-rank {rank}"
        )
    if targets is not None and (beyond := adapter.keys() - targets):
        raise BadCheckpoint(
            f"it adapts {' and '.join(sorted(beyond))}, for which this server has no room; "
            "launch with --lora-target-modules all"
        )

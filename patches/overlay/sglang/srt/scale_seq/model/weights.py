"""Copy checkpoint tensors into the model's parameters, and read them back."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import torch
from torch import nn

from sglang.srt.model_loader.weight_utils import default_weight_loader
from sglang.srt.scale_seq.model.files import TORCH
from sglang.srt.scale_seq.model.quantised import rounding
from sglang.srt.scale_seq.model.quantised.loading import as_parameters
from sglang.srt.scale_seq.model.quantised.methods import CheckpointMethods
from sglang.srt.scale_seq.rules import checkpoint
from sglang.srt.scale_seq.rules.checkpoint import BadCheckpoint

Model: TypeAlias = Any  # Qwen3ScaleSeqForCausalLM, which imports this module

# A checkpoint's projection: the fused module that holds it, and its shard there.
_FUSED: dict[str, tuple[str, str | int]] = {
    "q_proj": ("qkv_proj", "q"),
    "k_proj": ("qkv_proj", "k"),
    "v_proj": ("qkv_proj", "v"),
    "gate_proj": ("gate_up_proj", 0),
    "up_proj": ("gate_up_proj", 1),
}


def load(model: Model, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
    """A checkpoint, whose files `files.choose_files` has judged. Its numbers are checked here."""
    check_finite(copy_in(model, weights).items())


@torch.no_grad()
def copy_in(model: Model, weights: Iterable[tuple[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    """Any part of the model. Returns where each tensor has gone."""
    config, homes = model.config, {}
    tables = checkpoint.table_names(config)
    parameters, rounded = dict(model.named_parameters()), _rounded(model)
    for name, tensor in as_parameters(model, weights):
        if name in tables and model.model.embed_tokens is not None:
            model.model.embed_tokens.load_table(tables.index(name), tensor)
            homes[name] = model.model.embed_tokens.tables[tables.index(name)]
        if config.tie_word_embeddings and name == checkpoint.HEAD:
            continue
        if config.tie_word_embeddings and name == checkpoint.FIRST_TABLE:
            name = checkpoint.HEAD
        given, (name, shard) = name, _locate(name)
        if name in rounded:
            rounding.copy_rounded(model, rounded[name], given, tensor)
        elif name in parameters:  # else it is another pipeline stage's
            parameter = parameters[name]
            getattr(parameter, "weight_loader", default_weight_loader)(parameter, tensor, *shard)
            homes[name] = parameter.data
    return homes


def read(model: Model, name: str) -> torch.Tensor:
    """The tensor that a checkpoint calls `name`, from a model that is neither split nor FP8."""
    shapes, tables = checkpoint.tensor_shapes(model.config), checkpoint.table_names(model.config)
    num_rows = shapes[name][0]
    if name in tables:
        assert model.model.embed_tokens is not None
        return model.model.embed_tokens.tables[tables.index(name), :num_rows]
    fused_name, _ = _locate(name)
    parts = [part for part in shapes if _locate(part)[0] == fused_name]
    start = sum(shapes[part][0] for part in parts[: parts.index(name)])
    return model.get_parameter(fused_name)[start : start + num_rows]


def parameter_name(name: str) -> str:
    """Of the parameter that holds a checkpoint's tensor. A table's name stays as it is."""
    return _locate(name)[0]


def check_updatable(model: Model) -> None:
    if isinstance(model.quant_config, CheckpointMethods):
        raise BadCheckpoint(
            "a server with a quantised checkpoint takes no updates; restart it on the new "
            "checkpoint, or launch on plain weights with --quantization fp8"
        )
    if not all(map(rounding.takes_updates, _rounded(model).values())):
        raise BadCheckpoint(
            "--quantization fp8 takes updates from compute capability 8.9 on; restart the server "
            "on the new checkpoint, or launch without the flag"
        )


def _rounded(model: Model) -> dict[str, Any]:
    """The layers that `--quantization fp8` has rounded, by the names of their weights."""
    modules = model.named_modules() if model.quant_config is not None else ()
    return {f"{name}.weight": each for name, each in modules if rounding.has_been_rounded(each)}


def check_update(model: Model, weights: Sequence[tuple[str, torch.Tensor]]) -> None:
    """Raise `BadCheckpoint` unless every tensor fits. Any may be absent, as in a bucket."""
    check_updatable(model)
    shapes = checkpoint.tensor_shapes(model.config)
    for name, tensor in weights:
        if checkpoint.is_derived(name):
            continue
        checkpoint.check_tensor(shapes, name, tensor.shape)
        if tensor.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            raise BadCheckpoint(f"{name} is {tensor.dtype}; send float32, float16 or bfloat16")
        if type(tensor) not in (torch.Tensor, nn.Parameter) or tensor.layout != torch.strided:
            raise BadCheckpoint(f"{name} is sharded or sparse; send the whole, dense tensor")
    check_finite(weights)
    checkpoint.check_tie(model.config, dict(weights), TORCH)


def check_finite(weights: Iterable[tuple[str, torch.Tensor]]) -> None:
    """One pass over each tensor, with no copy of it, and one wait for each device."""
    extremes: dict[torch.device, dict[str, torch.Tensor]] = {}
    for name, tensor in weights:
        if tensor.is_floating_point() and tensor.numel():
            values = tensor.detach() if tensor.itemsize > 1 else tensor.bfloat16()
            extremes.setdefault(tensor.device, {})[name] = torch.stack(values.aminmax()).bfloat16()
    for found in extremes.values():
        verdicts = torch.stack(list(found.values())).isfinite().all(1).tolist()
        if False in verdicts:
            raise BadCheckpoint(
                f"{list(found)[verdicts.index(False)]} holds NaN or infinity; use an earlier step "
                "of the training"
            )


def changes_first_table(model: Model, weights: dict[str, torch.Tensor]) -> bool:
    """On this rank. It is not looked at if all the other tables come with it."""
    first, *others = checkpoint.table_names(model.config)
    if first not in weights or all(name in weights for name in others):
        return False
    return not model.model.embed_tokens.holds(0, weights[first])


def _locate(name: str) -> tuple[str, tuple[str | int, ...]]:
    """The parameter that holds a checkpoint's tensor, and the shard if it is a fused one."""
    for projection, (fused, shard) in _FUSED.items():
        if f".{projection}." in name:
            return name.replace(projection, fused), (shard,)
    return name, ()

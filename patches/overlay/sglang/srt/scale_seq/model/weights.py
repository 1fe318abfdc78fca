"""Copy checkpoint tensors into the model's parameters, and read them back."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import torch
from torch import nn

from sglang.srt.model_loader.weight_utils import default_weight_loader
from sglang.srt.scale_seq.model.files import TORCH
from sglang.srt.scale_seq.model.quantised.loading import as_parameters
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


@torch.no_grad()
def load(model: Model, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
    """Load any part of the model. A bad tensor raises before the first is copied.

    An update arrives as a list and is checked here. A checkpoint arrives as a stream, and
    `files.choose_files` has judged its files already.
    """
    config = model.config
    if isinstance(weights, Sequence):
        check_update(model, weights)
    tables = checkpoint.table_names(config)
    parameters = dict(model.named_parameters())
    for name, tensor in as_parameters(model, weights):
        if name in tables and model.model.embed_tokens is not None:
            model.model.embed_tokens.load_table(tables.index(name), tensor)
        if config.tie_word_embeddings and name == checkpoint.HEAD:
            continue
        if config.tie_word_embeddings and name == checkpoint.FIRST_TABLE:
            name = checkpoint.HEAD
        name, shard = _locate(name)
        if name in parameters:  # else it is another pipeline stage's
            parameter = parameters[name]
            getattr(parameter, "weight_loader", default_weight_loader)(parameter, tensor, *shard)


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
    if model.quant_config is not None:  # its weights were rescaled and transposed after loading
        raise BadCheckpoint(
            "a server with a quantised checkpoint or --quantization takes no updates; restart it "
            "on the new checkpoint, or launch on plain weights without the flag"
        )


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
    checkpoint.check_tie(model.config, dict(weights), TORCH)


def _locate(name: str) -> tuple[str, tuple[str | int, ...]]:
    """The parameter that holds a checkpoint's tensor, and the shard if it is a fused one."""
    for projection, (fused, shard) in _FUSED.items():
        if f".{projection}." in name:
            return name.replace(projection, fused), (shard,)
    return name, ()

"""Each token's last row at some layers, kept by slot so that it stays with a cached prefix."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

if TYPE_CHECKING:
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.scale_seq.model.projections import Residual


def usual_layers(depth: int) -> list[int]:
    """Those that EAGLE3 reads unless its config names others."""
    return [2, depth // 2, depth - 3]


def tap(runner: ModelRunner, layers: Sequence[int]) -> torch.Tensor:
    """[slots, layers, hidden], which every pass then fills. Call it before graphs are captured.

    A number stands for that layer's input, and the number of layers for the last one's output.
    """
    body, num_slots = runner.model.model, runner.token_to_kv_pool.size + runner.page_size
    shape = (num_slots, len(layers), body.hidden_size)
    states = torch.zeros(shape, dtype=runner.dtype, device=runner.device)
    for store, index in zip(states.unbind(1), layers, strict=True):
        if index < len(body.layers):
            keep = functools.partial(_keep_input, store, runner.model_config.rows_per_token)
            body.layers[index].register_forward_pre_hook(keep)
        else:
            body.layers[-1].register_forward_hook(functools.partial(_keep_output, store))
    return states


def _keep_input(store: torch.Tensor, streams: int, _: nn.Module, inputs: Any) -> None:
    _keep(store, inputs, inputs[0].rows[streams - 1 :: streams])


def _keep_output(store: torch.Tensor, _: nn.Module, inputs: Any, output: Residual) -> None:
    _keep(store, inputs, output.rows)


def _keep(store: torch.Tensor, inputs: Any, last_rows: torch.Tensor) -> None:
    *_, forward_batch = inputs
    store[forward_batch.out_cache_loc[: len(last_rows)]] = last_rows

"""EAGLE3: one Llama layer, over the target's states at a position and the token after it.

It reads the last row of each token, and embeds tokens with the first stream's table.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.nn.functional import linear, rms_norm, silu

from sglang.srt.scale_seq.model.rope import RowRotations, rotate
from sglang.srt.scale_seq.speculation.drafts.files import DraftFiles
from sglang.srt.scale_seq.speculation.drafts.model import ModelDraft
from sglang.srt.scale_seq.speculation.sequences import Sequences

if TYPE_CHECKING:
    from sglang.srt.model_executor.model_runner import ModelRunner


class Eagle3Draft(ModelDraft):
    token_cost = 0.08
    lead = 1

    def __init__(self, files: DraftFiles, runner: ModelRunner, chain_tokens: int) -> None:
        super().__init__(files, runner)
        self.window = chain_tokens  # these were drafted from its own states, not the target's
        self.num_streams = runner.model_config.rows_per_token
        tensors = files.tensors()
        offsets = tensors.pop("d2t")
        self.target_ids = (offsets + torch.arange(len(offsets))).long().to(runner.device)
        weights = {
            name.split(".")[-2]: tensor.to(runner.device, runner.dtype).contiguous()
            for name, tensor in tensors.items()
        }
        for fused, parts in (("qkv", ("q", "k", "v")), ("gate_up", ("gate", "up"))):
            weights[f"{fused}_proj"] = torch.cat([weights.pop(f"{part}_proj") for part in parts])
        self.weights = weights
        with torch.device(runner.device):
            self.rotations = RowRotations(files.config)

    def allocate(self, sequences: Sequences) -> None:
        """The target leaves its states by slot, so that they stay with a cached prefix."""
        super().allocate(sequences)
        layers = self.files.tapped_layers
        shape = (self.pool.num_slots, len(layers), self.files.config.hidden_size)
        self.tapped = self.pool.kv.new_zeros(shape)
        for store, index in zip(self.tapped.unbind(1), layers, strict=True):
            keep = functools.partial(self._keep, store)
            self.runner.model.model.layers[index].register_forward_pre_hook(keep)

    def pool_tensors(self) -> list[torch.Tensor]:
        return [*super().pool_tensors(), self.tapped]

    def forget(self, slots: torch.Tensor) -> None:
        super().forget(slots)
        self.tapped.index_fill_(0, slots.long(), 0)

    def run(
        self,
        tokens: torch.Tensor,
        positions: torch.Tensor,
        slots: torch.Tensor,
        previous: torch.Tensor | None,
    ) -> torch.Tensor:
        weights, states = self.weights, previous
        if states is None:
            states = linear(self.tapped[slots].flatten(1), weights["fc"])
        embedded = self.runner.model.model.embed_tokens(tokens)[:: self.num_streams]
        both = [self._norm(embedded, "input_layernorm"), self._norm(states, "hidden_norm")]
        qkv = linear(torch.cat(both, dim=-1), weights["qkv_proj"])
        states = states + linear(self._attend(qkv, positions, slots), weights["o_proj"])
        normed = self._norm(states, "post_attention_layernorm")
        gate, up = linear(normed, weights["gate_up_proj"]).chunk(2, dim=-1)
        return states + linear(silu(gate) * up, weights["down_proj"])

    def choose(self, states: torch.Tensor) -> torch.Tensor:
        logits = linear(self._norm(states, "norm"), self.weights["lm_head"])
        return self.target_ids[logits.argmax(-1)]

    def _keep(self, store: torch.Tensor, _: nn.Module, inputs: tuple[Any, ...]) -> None:
        rows, _, forward_batch = inputs
        last_rows = rows[self.num_streams - 1 :: self.num_streams]
        store[forward_batch.out_cache_loc[: len(last_rows)]] = last_rows

    def _norm(self, states: torch.Tensor, name: str) -> torch.Tensor:
        weight = self.weights[name]
        return rms_norm(states, weight.shape, weight, self.files.config.rms_norm_eps)

    def _attend(
        self, qkv: torch.Tensor, positions: torch.Tensor, slots: torch.Tensor
    ) -> torch.Tensor:
        num_heads, num_kv_heads = self.pool.num_heads, self.pool.head_num
        heads = qkv.view(len(qkv), num_heads + 2 * num_kv_heads, -1)
        rotated = rotate(heads[:, :-num_kv_heads], self.rotations(positions))
        keys, values = self.pool.get_kv_buffer(0)
        keys[slots], values[slots] = rotated[:, num_heads:], heads[:, -num_kv_heads:]
        q = rotated[:, :num_heads].contiguous()
        out, pages = torch.empty_like(q), (-1, self.runner.page_size, *keys.shape[1:])
        self.backend.attend(q, (keys.view(pages), values.view(pages)), out)
        return out.flatten(1)

"""The arithmetic that the server and `scale-seq draft` share. Each brings its own attention."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch.nn.functional import linear, rms_norm, silu

from sglang.srt.scale_seq.model.rope import RowRotations, rotate
from sglang.srt.scale_seq.speculation.drafts.eagle3.formats import Layout, Tensors

# From Q, K and V before `rotated`, side by side, to the attended values: [tokens, heads, head_dim].
Attend = Callable[[torch.Tensor], torch.Tensor]

_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


class Network:
    def __init__(self, layout: Layout, tensors: Tensors, device: str, dtype: torch.dtype) -> None:
        self.layout = layout
        self.target_ids = (tensors["d2t"] + torch.arange(layout.vocab_size)).long().to(device)
        self.weights = {
            _short(name): tensor.to(device, dtype, copy=True).contiguous()
            for name, tensor in tensors.items()
            if name != "d2t"
        }
        for fused, parts in self._fused().items():
            self.weights[fused] = torch.cat([self.weights.pop(part) for part in parts])
        with torch.device(device):
            self.rotations = RowRotations(layout.layer)

    def tensors(self, dtype: torch.dtype) -> Tensors:
        """As it was given them, on the CPU."""
        shapes, weights = self.layout.shapes(), dict(self.weights)
        names = {_short(name): name for name in shapes if name != "d2t"}
        for fused, parts in self._fused().items():
            sizes = [shapes[names[part]][0] for part in parts]
            weights.update(zip(parts, weights.pop(fused).split(sizes), strict=True))
        tensors = {names[k]: v.detach().to("cpu", dtype, copy=True) for k, v in weights.items()}
        return tensors | {"d2t": self.target_ids.cpu() - torch.arange(self.layout.vocab_size)}

    def read(self, tapped: torch.Tensor) -> torch.Tensor:
        """The target's states, [tokens, layers, hidden], as one of the draft's for each token."""
        joined, layout = tapped.flatten(1), self.layout
        if layout.norm_before_fc:
            joined = self._norm(joined, "input_norm")
        if layout.fc_norm:
            apart = rms_norm(
                joined.view_as(tapped), tapped.shape[2:], eps=layout.layer.rms_norm_eps
            )
            joined = apart.flatten(1) * self.weights["fc_norm"]
        return linear(joined, self.weights["fc"])

    def layer(self, states: torch.Tensor, embedded: torch.Tensor, attend: Attend) -> torch.Tensor:
        """Returns what the next pass reads."""
        weights, layout, layer = self.weights, self.layout, self.layout.layer
        normed = self._norm(states, "hidden_norm")
        both = torch.cat([self._norm(embedded, "input_layernorm"), normed], dim=-1)
        heads = linear(both, weights["qkv_proj"]).unflatten(-1, (-1, layer.head_dim))
        states = normed if layout.norm_before_residual else states
        states = states + linear(attend(heads).flatten(1), weights["o_proj"])
        normed = self._norm(states, "post_attention_layernorm")
        gate, up = linear(normed, weights["gate_up_proj"]).chunk(2, dim=-1)
        states = states + linear(silu(gate) * up, weights["down_proj"])
        return self._norm(states, "norm") if layout.norm_output else states

    def rotated(self, heads: torch.Tensor, rotations: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Q, K and V."""
        num_kv_heads = self.layout.layer.num_key_value_heads
        q, k, v = heads.tensor_split([-2 * num_kv_heads, -num_kv_heads], dim=1)
        if "q_norm" in self.weights:
            q, k = self._norm(q, "q_norm"), self._norm(k, "k_norm")
        return rotate(q, rotations), rotate(k, rotations), v

    def logits(self, states: torch.Tensor) -> torch.Tensor:
        """Over `target_ids`."""
        normed = states if self.layout.norm_output else self._norm(states, "norm")
        return linear(normed, self.weights["lm_head"])

    def _norm(self, states: torch.Tensor, name: str) -> torch.Tensor:
        weight = self.weights[name]
        return rms_norm(states, weight.shape, weight, self.layout.layer.rms_norm_eps)

    def _fused(self) -> dict[str, tuple[str, ...]]:
        norms = tuple(f"fc_norm.{index}" for index in range(len(self.layout.tapped_layers)))
        return _FUSED | ({"fc_norm": norms} if self.layout.fc_norm else {})


def _short(name: str) -> str:
    module = name.removesuffix(".weight")
    return module.rpartition(".")[2] if module.startswith("midlayer.") else module

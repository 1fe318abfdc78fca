"""A draft's config and tensors, as SpecForge and `speculators` write them, EAGLE 3.1 included."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoConfig

from sglang.srt.scale_seq.states.taps import usual_layers

ARCHITECTURE = "LlamaForCausalLMEagle3"
_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
_OLD_NAMES = {
    "aux_norm_low": "fc_norm.0",
    "aux_norm_mid": "fc_norm.1",
    "aux_norm_high": "fc_norm.2",
}
# The tables are the target's, and d2t says all that t2d does.
_UNREAD = ("embed_tokens.weight", "t2d")

Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Layout:
    fields: dict[str, Any]  # config.json
    layer: Any  # the config of its one layer
    tapped_layers: list[int]  # of the target
    vocab_size: int  # of the tokens that it proposes
    window: int | None
    norm_before_fc: bool  # one norm over the target's states
    fc_norm: bool  # a norm for each
    norm_before_residual: bool
    norm_output: bool  # the next pass reads the normed state

    @classmethod
    def read(cls, fields: dict[str, Any], target_depth: int) -> Layout:
        options = fields | (fields.get("eagle_config") or {})
        of_layer = dict(fields.get("transformer_layer_config") or fields)
        layer = AutoConfig.for_model(of_layer.pop("model_type", "qwen3"), **of_layer)
        # sglang's `eagle_config` counts a layer's output, and the top level its input.
        named = [index + 1 for index in options.get(_LAYER_IDS) or ()]
        slides = "sliding_attention" in (getattr(layer, "layer_types", None) or ())
        return cls(
            fields,
            layer,
            fields.get(_LAYER_IDS) or named or usual_layers(target_depth),
            fields.get("draft_vocab_size") or layer.vocab_size,
            of_layer.get("sliding_window") if slides else None,
            bool(options.get("norm_before_fc")),
            bool(options.get("fc_norm") or options.get("use_aux_norm")),
            bool(options.get("norm_before_residual")),
            bool(options.get("norm_output")),
        )

    def shapes(self) -> dict[str, tuple[int, ...]]:
        layer, num_taps = self.layer, len(self.tapped_layers)
        hidden, mlp, head = layer.hidden_size, layer.intermediate_size, layer.head_dim
        q_width, kv_width = layer.num_attention_heads * head, layer.num_key_value_heads * head
        shapes: dict[str, tuple[int, ...]] = {
            "fc": (hidden, num_taps * hidden),
            "midlayer.hidden_norm": (hidden,),
            "midlayer.input_layernorm": (hidden,),
            "midlayer.self_attn.q_proj": (q_width, 2 * hidden),
            "midlayer.self_attn.k_proj": (kv_width, 2 * hidden),
            "midlayer.self_attn.v_proj": (kv_width, 2 * hidden),
            "midlayer.self_attn.o_proj": (hidden, q_width),
            "midlayer.post_attention_layernorm": (hidden,),
            "midlayer.mlp.gate_proj": (mlp, hidden),
            "midlayer.mlp.up_proj": (mlp, hidden),
            "midlayer.mlp.down_proj": (hidden, mlp),
            "norm": (hidden,),
            "lm_head": (self.vocab_size, hidden),
        }
        if self.norm_before_fc:
            shapes["input_norm"] = (num_taps * hidden,)
        if self.fc_norm:
            shapes |= {f"fc_norm.{index}": (hidden,) for index in range(num_taps)}
        if layer.model_type == "qwen3":
            shapes |= {f"midlayer.self_attn.{side}_norm": (head,) for side in "qk"}
        # A draft id plus its entry in d2t is the target's id.
        return {f"{name}.weight": shape for name, shape in shapes.items()} | {
            "d2t": (self.vocab_size,)
        }

    def from_stored(self, stored: Tensors) -> Tensors:
        """Under the names of `shapes`."""
        tensors = {}
        for name, tensor in stored.items():
            name = re.sub(r"^layers\.0\.", "midlayer.", name.removeprefix("model."))
            module, dot, rest = name.partition(".")
            if name not in _UNREAD:
                tensors[_OLD_NAMES.get(module, module) + dot + rest] = tensor
        if self.vocab_size == self.layer.vocab_size:
            tensors.setdefault("d2t", torch.zeros(self.vocab_size, dtype=torch.long))
        return tensors

    def to_stored(self, tensors: Tensors) -> Tensors:
        ids = tensors["d2t"] + torch.arange(self.vocab_size)
        tensors = tensors | {"t2d": torch.isin(torch.arange(self.layer.vocab_size), ids)}
        prefix = "layers.0." if is_speculators(self.fields) else "midlayer."
        return {name.replace("midlayer.", prefix): tensor for name, tensor in tensors.items()}

    def unsupported(self) -> str | None:
        """What the network does not implement, to follow the draft's name."""
        layer = self.layer
        needed = {
            "num_hidden_layers": (layer.num_hidden_layers, 1),
            "hidden_act": (layer.hidden_act, "silu"),
            "partial_rotary_factor": (layer.rope_parameters.get("partial_rotary_factor", 1), 1),
            "embed_requires_grad": (bool(self.fields.get("embed_requires_grad")), False),
        }
        faults = (
            f"has {name} {found}, and the server needs {value}"
            for name, (found, value) in needed.items()
            if found != value
        )
        return next(faults, None)


def is_speculators(fields: dict[str, Any]) -> bool:
    return fields.get("speculators_model_type") == "eagle3"


def is_eagle3(fields: dict[str, Any]) -> bool:
    return is_speculators(fields) or fields.get("architectures") == [ARCHITECTURE]

"""A layer's projections: their sizes, how they are fused, and each rank's share."""

from __future__ import annotations

from typing import NamedTuple

from transformers import PretrainedConfig

FUSED = {
    "qkv_proj": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "o_proj": ("self_attn.o_proj",),
    "gate_up_proj": ("mlp.gate_proj", "mlp.up_proj"),
    "down_proj": ("mlp.down_proj",),
}


class Share(NamedTuple):
    """The features of one side of a projection that a rank holds."""

    total: int
    start: int
    size: int

    @property
    def held(self) -> slice:
        return slice(self.start, self.start + self.size)


class Layout:
    def __init__(self, config: PretrainedConfig, tp_rank: int = 0, tp_size: int = 1) -> None:
        def split(num_units: int, unit: int = 1) -> Share:
            """With fewer heads than ranks, neighbouring ranks hold the same head."""
            size = max(1, num_units // tp_size)
            return Share(num_units * unit, tp_rank * num_units // tp_size * unit, size * unit)

        hidden = Share(config.hidden_size, 0, config.hidden_size)
        q = split(config.num_attention_heads, config.head_dim)
        kv = split(config.num_key_value_heads, config.head_dim)
        mlp = split(config.intermediate_size)
        self.num_layers: int = config.num_hidden_layers
        self.inputs = {"qkv_proj": hidden, "o_proj": q, "gate_up_proj": hidden, "down_proj": mlp}
        self.outputs: dict[str, tuple[Share, ...]] = {
            "qkv_proj": (q, kv, kv),
            "o_proj": (hidden,),
            "gate_up_proj": (mlp, mlp),
            "down_proj": (hidden,),
        }

    def widths(self, fused: str) -> tuple[int, ...]:
        return tuple(share.size for share in self.outputs[fused])


def fused_named(names: set[str]) -> set[str]:
    """The fused projections that `--lora-target-modules` names, whole or by any part."""
    return {
        fused
        for fused, parts in FUSED.items()
        if names & {"all", fused, *(part.rpartition(".")[2] for part in parts)}
    }

"""One Qwen3 decoder layer, over rows."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from transformers import PretrainedConfig

from sglang.srt.layers.layernorm import RMSNorm
from sglang.srt.layers.linear import (
    MergedColumnParallelLinear,
    QKVParallelLinear,
    RowParallelLinear,
)
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.model_executor.forward_context import get_attn_backend
from sglang.srt.scale_seq.config import num_streams
from sglang.srt.scale_seq.model.projections import Projections, Residual
from sglang.srt.scale_seq.model.rope import rotate

if TYPE_CHECKING:
    from sglang.srt.layers.quantization.base_config import QuantizationConfig
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch


def _options(quant_configs: Callable[[str], Any], bias: bool, prefix: str) -> dict[str, Any]:
    return {"bias": bias, "quant_config": quant_configs(prefix), "prefix": prefix}


class RowAttention(nn.Module):
    """From the QKV projection's output to the input of `o_proj`. It also holds both of those."""

    def __init__(
        self,
        config: PretrainedConfig,
        layer_id: int,
        quant_configs: Callable[[str], QuantizationConfig | None],
        prefix: str,
    ) -> None:
        super().__init__()
        self.num_streams, self.head_dim = num_streams(config), config.head_dim
        options = partial(_options, quant_configs, config.attention_bias)
        self.qkv_proj = QKVParallelLinear(
            config.hidden_size,
            self.head_dim,
            config.num_attention_heads,
            config.num_key_value_heads,
            **options(f"{prefix}.qkv_proj"),
        )
        self.o_proj = RowParallelLinear(
            config.num_attention_heads * self.head_dim,
            config.hidden_size,
            **options(f"{prefix}.o_proj"),
        )
        self.q_norm = RMSNorm(self.head_dim, eps=config.rms_norm_eps)
        self.k_norm = RMSNorm(self.head_dim, eps=config.rms_norm_eps)
        # RadixAttention cuts its input to the batch's token count, so it sees rows as more heads.
        self.attn = RadixAttention(
            self.num_streams * self.qkv_proj.num_heads,
            self.head_dim,
            self.head_dim**-0.5,
            num_kv_heads=self.num_streams * self.qkv_proj.num_kv_heads,
            layer_id=layer_id,
            prefix=f"{prefix}.attn",
        )
        self.attn.kv_scales = None  # a quantised checkpoint may bring some

    def forward(
        self, qkv: torch.Tensor, rotations: torch.Tensor, forward_batch: ForwardBatch
    ) -> torch.Tensor:
        num_rows = len(qkv)
        q = get_attn_backend().store(
            self, qkv.view(num_rows, -1, self.head_dim), rotations, forward_batch
        )
        q = q.view(num_rows // self.num_streams, -1)  # [tokens, n * heads * head_dim]
        return self.attn(q, None, None, forward_batch, save_kv_cache=False).view(num_rows, -1)

    def rotated(
        self, qkv: torch.Tensor, rotations: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Q, K and V after the norms and RoPE, in plain torch."""
        num_kv_heads = self.qkv_proj.num_kv_heads
        q, k, v = qkv.split([self.qkv_proj.num_heads, num_kv_heads, num_kv_heads], dim=1)
        q, k = self.q_norm.forward_native(q), self.k_norm.forward_native(k)
        return rotate(q, rotations), rotate(k, rotations), v


class RowLayer(nn.Module):
    def __init__(
        self,
        config: PretrainedConfig,
        layer_id: int,
        quant_configs: Callable[[str], QuantizationConfig | None],
        prefix: str,
    ) -> None:
        super().__init__()
        hidden_size, mlp_size = config.hidden_size, config.intermediate_size
        self.is_last = layer_id == config.num_hidden_layers - 1
        self.input_layernorm = RMSNorm(hidden_size, eps=config.rms_norm_eps)
        self.self_attn = RowAttention(config, layer_id, quant_configs, f"{prefix}.self_attn")
        self.self_attn.attn.is_last = self.is_last
        self.post_attention_layernorm = RMSNorm(hidden_size, eps=config.rms_norm_eps)
        options = partial(_options, quant_configs, False)
        gate_up_proj = MergedColumnParallelLinear(
            hidden_size, [mlp_size, mlp_size], **options(f"{prefix}.mlp.gate_up_proj")
        )
        down_proj = RowParallelLinear(mlp_size, hidden_size, **options(f"{prefix}.mlp.down_proj"))
        self.mlp = nn.ModuleDict({"gate_up_proj": gate_up_proj, "down_proj": down_proj})
        self.project = Projections()
        self.project.successors = {
            self.self_attn.qkv_proj: (self.self_attn.o_proj, None),
            self.self_attn.o_proj: (gate_up_proj, self.post_attention_layernorm),
        }

    def precede(self, layer: RowLayer) -> None:
        self.project.successors[self.mlp["down_proj"]] = (
            layer.self_attn.qkv_proj,
            layer.input_layernorm,
        )

    def forward(
        self, residual: Residual, rotations: torch.Tensor, forward_batch: ForwardBatch
    ) -> Residual:
        """Overwrites the rows, [tokens * n, hidden]. The last layer returns [tokens, hidden]."""
        attention, project, rows = self.self_attn, self.project, residual.rows
        qkv = project.normed(residual, self.input_layernorm, attention.qkv_proj)
        attended = attention(qkv, rotations, forward_batch)
        if self.is_last:  # every row's K and V are stored, and only the last stream goes on
            last = slice(attention.num_streams - 1, None, attention.num_streams)
            rows, attended = rows[last].contiguous(), attended[last].contiguous()
        residual = project.added(rows, attended, attention.o_proj)
        gated = project.gated(residual, self.post_attention_layernorm, self.mlp["gate_up_proj"])
        return project.added(residual.rows, gated, self.mlp["down_proj"])

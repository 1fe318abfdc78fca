"""Round one layer's K and V as a server with `--kv-cache-dtype int4` does, by its own code."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from transformers.models.qwen3 import modeling_qwen3 as qwen3

from scale_seq.stack.new_files import OUR_PACKAGE, OVERLAY
from scale_seq.stack.series import DEFAULT_PATCHES

if TYPE_CHECKING:
    from sglang.srt.scale_seq.int4 import fitting, packing
else:
    __path__ = [str(DEFAULT_PATCHES / OVERLAY / OUR_PACKAGE / "int4")]
    from scale_seq.models.verify.int4 import fitting, packing

fixed_tokens = fitting.fixed_tokens


class Int4Cache:
    """Stands in for one layer's KV cache."""

    def __init__(
        self,
        layer: qwen3.Qwen3DecoderLayer,
        rows: torch.Tensor,  # [1, rows, hidden]: `fixed_tokens`, as they enter the layer
        rotations: tuple[torch.Tensor, torch.Tensor],
        frequencies: torch.Tensor,
        context_tokens: int,
    ) -> None:
        attention, normed = layer.self_attn, layer.input_layernorm(rows)
        heads = (*rows.shape[:2], -1, attention.head_dim)
        q = attention.q_norm(attention.q_proj(normed).view(heads))
        k = attention.k_norm(attention.k_proj(normed).view(heads))
        q, k = qwen3.apply_rotary_pos_emb(q, k, *rotations, unsqueeze_dim=2)
        basis = fitting.fit(q[0], k[0], frequencies, context_tokens)
        self._basis = fitting.Basis(*(part.to(rows.device) for part in basis))
        self._rotation = packing.hadamard(attention.head_dim).to(rows.device)

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any) -> tuple[torch.Tensor, ...]:
        mean, for_queries, for_keys = self._basis
        keys, values = (
            packing.dequantise(*packing.quantise(x))
            for x in ((keys - mean[:, None]) @ for_keys, values @ self._rotation)
        )
        return keys @ for_queries.mT, values @ self._rotation

"""4-bit KV on the CPU."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from sglang.srt.scale_seq.attention.base import Cache
from sglang.srt.scale_seq.attention.sdpa import SdpaBackend
from sglang.srt.scale_seq.int4.base import Int4Backend
from sglang.srt.scale_seq.int4.packing import hadamard, pack, unpack

if TYPE_CHECKING:
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch
    from sglang.srt.scale_seq.model.layer import RowAttention


class Int4SdpaBackend(Int4Backend, SdpaBackend):
    def read(self, cache: Cache, pages: torch.Tensor) -> Cache:
        shape = (self.num_streams, self.num_kv_heads, self.head_dim)
        k, v = (unpack(pool[pages], *shape).flatten(2, 3) for pool in cache)
        return k, v @ hadamard(self.head_dim)

    def store(
        self,
        layer: RowAttention,
        qkv: torch.Tensor,
        rotations: torch.Tensor,
        forward_batch: ForwardBatch,
    ) -> torch.Tensor:
        (q, k, v), layer_id = layer.rotated(qkv, rotations), layer.attn.layer_id
        for_queries, for_keys, for_values = self.calibration.matrices[layer_id].split(
            self.num_kv_heads
        )
        k = torch.einsum("rhd,hde->rhe", k - self.calibration.means[layer_id], for_keys)
        slots = self.new_slots(layer_id, forward_batch)
        for pool, heads in zip(self.slots(layer_id), (k, v @ for_values[0]), strict=True):
            words = pack(heads.unflatten(0, (-1, self.num_streams)))
            pool[slots, : words.shape[1]] = words
        q = torch.einsum("rhgd,hde->rhge", q.unflatten(1, (self.num_kv_heads, -1)), for_queries)
        return q.flatten(1, 2).contiguous()

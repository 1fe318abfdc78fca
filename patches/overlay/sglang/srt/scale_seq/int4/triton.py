"""4-bit KV on any card from Ampere on."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from sglang.srt.scale_seq.attention.triton import TritonBackend
from sglang.srt.scale_seq.int4.base import Int4Backend
from sglang.srt.scale_seq.int4.read_kernels import STEP, WIDE, int4_layout
from sglang.srt.scale_seq.int4.store_kernel import rotate_and_pack
from sglang.srt.scale_seq.kernels.paged_attention import Layout, Tiling

if TYPE_CHECKING:
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.scale_seq.model.layer import RowAttention


class Int4TritonBackend(Int4Backend, TritonBackend):
    layout: Layout
    wide_tiling = WIDE
    min_saved_bytes = 128 * 2**20  # a repeated read costs its arithmetic again, even from L2

    def __init__(self, runner: ModelRunner) -> None:
        super().__init__(runner)
        self.layout = int4_layout(
            self.num_streams, self.num_kv_heads, self.page_size, self.slot_words
        )

    def choose_tiling(self, num_queries: int) -> Tiling:
        if num_queries <= STEP.queries and not self.deterministic:
            return STEP
        return super().choose_tiling(num_queries)

    def store(
        self,
        layer: RowAttention,
        qkv: torch.Tensor,
        rotations: torch.Tensor,
        forward_batch: ForwardBatch,
    ) -> torch.Tensor:
        layer_id = layer.attn.layer_id
        return rotate_and_pack(
            qkv,
            (layer.q_norm.weight, layer.k_norm.weight),
            layer.q_norm.variance_epsilon,
            rotations,
            self.slots(layer_id),
            self.new_slots(layer_id, forward_batch),
            self.calibration.means[layer_id],
            self.calibration.matrices[layer_id],
            self.layout,
            self.deterministic,
        )

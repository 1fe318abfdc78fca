"""What sglang asks of a LoRA manager in each release, and its names for LoRA's settings."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sglang.srt.scale_seq.compat.releases import within

if TYPE_CHECKING:
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch

_IS_LATER = within(">=1.0.1")
NUM_SLOTS = "max_device_loras" if _IS_LATER else "max_loras_per_batch"
EVICTION_POLICY = "device_lora_eviction_policy" if _IS_LATER else "lora_eviction_policy"
UNPICKLE = "deserialize_own_rank" if within(">=0.5.21") else "_deserialize_own_rank"


class GraphSupport:
    """The graph runners' questions, for a manager whose buffers already fit every batch."""

    attn_dp_enabled = enable_dp_attention = False
    supports_prefill_cuda_graph = True
    prefill_cuda_graph_max_bs = 2**31

    def can_use_prefill_cuda_graph(self, forward_batch: ForwardBatch) -> bool:
        return True

    def _nothing_to_prepare(self, **sizes: int | None) -> None:
        return None

    init_cuda_graph_batch_info = init_decode_cuda_graph_batch_info = _nothing_to_prepare
    init_prefill_cuda_graph_batch_info = reset_routing_cache = _nothing_to_prepare

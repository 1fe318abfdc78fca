"""A plain and a cascade decode graph for each size, where a backend cannot ask for variants.

The two are told apart within the label that sglang keeps for LoRA's variants.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from sglang.srt.model_executor.runner.decode_cuda_graph_runner import DecodeCudaGraphRunner
from sglang.srt.scale_seq.compat.attention import CASCADE, AttentionBackend

if TYPE_CHECKING:
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch
    from sglang.srt.model_executor.model_runner import ModelRunner


class CascadeGraphRunner(DecodeCudaGraphRunner):
    def __init__(self, model_runner: ModelRunner, **options: Any) -> None:
        # A batch without adapters then replays a graph without their GEMMs.
        self.record_nolora_graph = bool(model_runner.server_args.enable_lora)
        super().__init__(model_runner, **options)

    def capture_one_shape(
        self,
        size: int,
        forward: Callable[..., Any],
        stream_idx: int | None = None,
        variant_label: str | None = None,
        *other_variants: str | None,
    ) -> None:
        super().capture_one_shape(size, forward, stream_idx, variant_label, *other_variants)
        if self.attn_backend.can_cascade(size):
            self.attn_backend.captured_variant = CASCADE
            label = _cascading(variant_label)
            super().capture_one_shape(size, forward, stream_idx, label, *other_variants)
            self.attn_backend.captured_variant = None

    def _resolve_lora_variant(self, forward_batch: ForwardBatch) -> str | None:
        backend, size = self.attn_backend, forward_batch.batch_size
        label: str | None = super()._resolve_lora_variant(forward_batch)
        if not backend.cascade_pays or size > self.max_bs:
            return label
        can_cascade = backend.can_cascade(self._pad_to_bucket(size, self.capture_bs))
        return _cascading(label) if can_cascade else label


def _cascading(label: str | None) -> str:
    return f"{label}+{CASCADE}" if label else CASCADE


def runner_class(proceed: Callable[[], type], runner: ModelRunner) -> type:
    return CascadeGraphRunner if isinstance(runner.attn_backend, AttentionBackend) else proceed()

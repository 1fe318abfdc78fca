"""What the attention backends need from a release: FA3, and a say in which decode graph runs."""

from __future__ import annotations

import importlib
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, ClassVar

from sglang.srt.layers.attention import base_attn_backend
from sglang.srt.scale_seq.compat.releases import within

if TYPE_CHECKING:
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode

PLAIN, CASCADE = "plain", "cascade"


class AttentionBackend(base_attn_backend.AttentionBackend):
    requires_eager_metadata = True  # the step before a graph has host logic
    cascade_pays = False
    captured_variant: str | None = None  # set by `CascadeGraphRunner`, where a release needs that

    @property
    def capturing_cascade(self) -> bool:
        if within(">=1.0.1"):
            from sglang.srt.model_executor.runner_utils.capture_mode import (
                get_capture_attention_variant,
            )

            return bool(get_capture_attention_variant() == CASCADE)
        return self.captured_variant == CASCADE

    def can_cascade(self, num_requests: int) -> bool:
        return False

    def get_decode_graph_variants(
        self, capture_forward_mode: ForwardMode, captured_req_width: int
    ) -> _CascadeVariants | None:
        """Asked from 1.0.1 on."""
        return _CascadeVariants(self) if self.can_cascade(2) else None


@dataclass(frozen=True)
class _CascadeVariants:
    """sglang captures both at every size. Where a size cannot cascade, both are plain."""

    backend: AttentionBackend
    capture_labels: ClassVar[tuple[str, ...]] = (PLAIN, CASCADE)

    def select(self, forward_batch: ForwardBatch) -> str:
        return CASCADE if self.backend.cascade_pays else PLAIN


def import_fa3() -> ModuleType:
    return importlib.import_module("sgl_fa3" if within(">=1.0.1") else "sgl_kernel.flash_attn")

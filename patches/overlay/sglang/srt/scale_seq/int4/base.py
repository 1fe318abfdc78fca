"""What the backends for 4-bit KV share. Their `Cache` is of words: [pages, page_size, words]."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from sglang.srt.scale_seq.attention.base import Cache, RowBackend

if TYPE_CHECKING:
    from sglang.srt.model_executor.model_runner import ModelRunner


class Int4Backend(RowBackend):
    def __init__(self, runner: ModelRunner) -> None:
        super().__init__(runner)
        self.calibration = runner.scale_seq_calibration
        self.query_dtype, self.slot_words = self.dtype, self.slot_bytes // 2

    def slots(self, layer_id: int) -> Cache:
        """[slots, words]"""
        k, v = self.token_to_kv_pool.get_kv_buffer(layer_id)
        return k.view(torch.int16).flatten(1), v.view(torch.int16).flatten(1)

    def pages(self, layer_id: int) -> Cache:
        shape, (k, v) = (-1, self.page_size, self.slot_words), self.slots(layer_id)
        return k.view(shape), v.view(shape)

"""4-bit KV with FA3, which takes only long prefills and a cascade's prefixes."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sglang.srt.scale_seq.attention.base import Attend, RowBatch
from sglang.srt.scale_seq.attention.fa3 import Fa3Backend
from sglang.srt.scale_seq.int4.pieces import Pieces
from sglang.srt.scale_seq.int4.triton import Int4TritonBackend

if TYPE_CHECKING:
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch
    from sglang.srt.model_executor.model_runner import ModelRunner

_LONG_ROWS = 512
_PIECE_BYTES = 128 * 2**20


class Int4Fa3Backend(Int4TritonBackend, Fa3Backend):
    def __init__(self, runner: ModelRunner) -> None:
        super().__init__(runner)
        page_bytes = 2 * self.page_rows * self.num_kv_heads * self.head_dim * self.dtype.itemsize
        self.pieces = Pieces(
            self.layout, super().plan, self.plan_fa3, _LONG_ROWS, _PIECE_BYTES // page_bytes
        )

    def plan(self, batch: RowBatch) -> Attend:
        if not (batch.packed_rows and self.takes_shortcuts):
            return super().plan(batch)
        return self.pieces.plan_prefixes(batch, self.token_to_kv_pool.size // self.page_size + 1)

    def plan_eagerly(self, batch: RowBatch, forward_batch: ForwardBatch) -> Attend:
        is_decode = forward_batch.forward_mode.is_decode()
        if is_decode or batch.max_q_rows < _LONG_ROWS or not self.takes_shortcuts:
            return super().plan_eagerly(batch, forward_batch)
        return self.pieces.plan(
            batch,
            [int(count) * self.num_streams for count in forward_batch.extend_seq_lens_cpu],
            (forward_batch.seq_lens_cpu * self.num_streams).tolist(),
        )

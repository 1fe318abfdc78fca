"""4-bit KV with FA3, which takes only the long prefills."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sglang.srt.scale_seq.attention.base import Attend, RowBatch
from sglang.srt.scale_seq.attention.fa3 import Fa3Backend
from sglang.srt.scale_seq.int4.pieces import Pieces
from sglang.srt.scale_seq.int4.triton import Int4TritonBackend

if TYPE_CHECKING:
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch

_LONG_ROWS = 512
_PIECE_BYTES = 128 * 2**20


class Int4Fa3Backend(Int4TritonBackend, Fa3Backend):
    def plan_eagerly(self, batch: RowBatch, forward_batch: ForwardBatch) -> Attend:
        is_decode = forward_batch.forward_mode.is_decode()
        if is_decode or batch.max_q_rows < _LONG_ROWS or not self.takes_shortcuts:
            return super().plan_eagerly(batch, forward_batch)
        page_bytes = 2 * self.page_rows * self.num_kv_heads * self.head_dim * self.dtype.itemsize
        pieces = Pieces(
            self.layout, self.plan, self.plan_fa3, _LONG_ROWS, _PIECE_BYTES // page_bytes
        )
        return pieces.plan(
            batch,
            [int(count) * self.num_streams for count in forward_batch.extend_seq_lens_cpu],
            (forward_batch.seq_lens_cpu * self.num_streams).tolist(),
        )

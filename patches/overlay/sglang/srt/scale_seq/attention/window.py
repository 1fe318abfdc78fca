"""Attention in the layers that have a sliding window.

Their page table starts at the first page that a query can see, so a kernel never meets a page
that has been freed. With sglang's window pool, it holds that pool's page numbers.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch
    from sglang.srt.scale_seq.attention.base import RowBackend, RowBatch
    from sglang.srt.scale_seq.rules.checkpoint import Window


class WindowLayers:
    """A backend's second plan. Its methods follow the backend's own."""

    def __init__(self, backend: RowBackend, window: Window) -> None:
        self.backend, self.rows, self.layers = backend, window.rows, frozenset(window.layers)
        self.reach = window.reach(backend.num_streams)
        if backend.deterministic:  # key tiles must start where they would in any other batch
            self.reach = backend.req_to_token_pool.req_to_token.shape[1]
        # The window pool's slot for each of the scheduler's, if there is such a pool.
        self.to_pool = getattr(backend.token_to_kv_pool, "full_to_swa_index_mapping", None)
        self.copied_slots: torch.Tensor | None = None

    def plan_eagerly(self, whole: RowBatch, forward_batch: ForwardBatch) -> None:
        batch = self._allocate(whole)
        self.backend.fill(batch, forward_batch, self.reach, self.to_pool)
        self.attend, self.copied_slots = self.backend.plan(batch), None

    def allocate_for_graphs(self, whole: RowBatch) -> None:
        self.graph_buffers = self._allocate(whole)
        self.graph_slots = torch.zeros_like(whole.kv_rows, dtype=torch.int64)

    def copy_before_graph(self, forward_batch: ForwardBatch) -> None:
        size = forward_batch.batch_size
        self.graph_batch = self.graph_buffers.first(size)
        self.backend.fill(self.graph_batch, forward_batch, self.reach, self.to_pool)
        if self.to_pool is not None:
            slots = forward_batch.out_cache_loc[:size]  # without the padding, when it is replayed
            torch.index_select(self.to_pool, 0, slots, out=self.graph_slots[: len(slots)])
            self.graph_slots[len(slots) : size].zero_()

    def plan_in_graph(self) -> None:
        self.attend = self.backend.plan(self.graph_batch)
        self.copied_slots = self.graph_slots[: len(self.graph_batch.kv_rows)]

    def own_slots(self, slots: torch.Tensor) -> torch.Tensor:
        """Where these layers store a pass's tokens.

        The scheduler may change `to_pool` while a decode graph runs, but waits for any other pass.
        """
        if self.to_pool is None:
            return slots
        return self.to_pool[slots] if self.copied_slots is None else self.copied_slots

    def _allocate(self, whole: RowBatch) -> RowBatch:
        num_sequences, all_pages = whole.page_table.shape
        tokens = self.reach + whole.max_q_rows // self.backend.num_streams
        num_pages = min(tokens // self.backend.page_size + 2, all_pages)
        return type(whole)(
            whole.page_table.new_zeros(num_sequences, num_pages),
            torch.empty_like(whole.kv_rows),
            whole.q_starts,
            whole.max_q_rows,
            window_rows=self.rows,
        )

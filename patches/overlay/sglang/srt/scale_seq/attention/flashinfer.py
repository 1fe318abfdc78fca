"""Attention through FlashInfer's prefill wrapper, which also decodes: a token is n queries."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from flashinfer import BatchPrefillWithPagedKVCacheWrapper as Wrapper

from sglang.srt.scale_seq.attention.base import Attend, RowBackend, RowBatch

if TYPE_CHECKING:
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch
    from sglang.srt.model_executor.model_runner import ModelRunner

_TILE_QUERIES = 128  # FlashInfer's largest


class FlashInferBackend(RowBackend):
    """FlashInfer plans on the host, so it does that before a graph, and from the host's lengths."""

    def __init__(self, runner: ModelRunner) -> None:
        super().__init__(runner)
        self.workspace = self._new_workspace(num_graph_requests=0)
        # Only the FA2 kernels split long keys and pack grouped heads, which decoding needs.
        self.decoder = Wrapper(self.workspace, backend="fa2")
        self.extender = Wrapper(self.workspace)
        self.graph_wrappers: dict[int, Wrapper] = {}
        self.plan_copied = torch.cuda.Event()

    def plan(self, batch: RowBatch) -> Attend:
        wrapper = self.wrapper
        return lambda q, cache, out: wrapper.run(q, cache, out=out)

    def describe(self, forward_batch: ForwardBatch) -> RowBatch:
        batch = super().describe(forward_batch)
        if forward_batch.forward_mode.is_decode():
            self.wrapper, new_tokens = self.decoder, [1] * forward_batch.batch_size
        else:
            self.wrapper, new_tokens = self.extender, forward_batch.extend_seq_lens_cpu
        self._plan_on_host(batch, forward_batch.seq_lens_cpu, new_tokens)
        return batch

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        super().init_cuda_graph_state(max_bs, max_num_tokens)
        self.graph_workspace = self._new_workspace(max_bs)
        self.graph_pages = torch.zeros_like(self.graph_buffers.page_table).flatten()

    def init_forward_metadata_out_graph(
        self, forward_batch: ForwardBatch, in_capture: bool = False
    ) -> None:
        super().init_forward_metadata_out_graph(forward_batch, in_capture)
        size, batch = forward_batch.batch_size, self.graph_batch
        if size not in self.graph_wrappers:
            self.graph_wrappers[size] = Wrapper(
                self.graph_workspace,
                backend="fa2",
                use_cuda_graph=True,
                qo_indptr_buf=torch.zeros_like(batch.q_starts),
                paged_kv_indptr_buf=torch.zeros_like(batch.q_starts),
                paged_kv_indices_buf=self.graph_pages,
                paged_kv_last_page_len_buf=torch.zeros_like(batch.kv_rows),
            )
        self.wrapper = self.graph_wrappers[size]
        self._plan_on_host(batch, forward_batch.seq_lens_cpu, [1] * size)

    def _new_workspace(self, num_graph_requests: int) -> torch.Tensor:
        """Room for a float32 result of every tile that a split of the keys can make."""
        group = self.num_heads // self.num_kv_heads
        card = torch.cuda.get_device_properties(self.device)
        num_tiles = max(
            2 * card.multi_processor_count // self.num_kv_heads,
            num_graph_requests + num_graph_requests * self.num_streams * group // _TILE_QUERIES,
        )
        num_floats = (num_tiles + 2) * _TILE_QUERIES * self.num_heads * (self.head_dim + 1)
        return torch.empty(4 * num_floats, dtype=torch.uint8, device=self.device)

    def _plan_on_host(self, batch: RowBatch, seq_lens: torch.Tensor, new_tokens: list[int]) -> None:
        kv_rows = seq_lens[: len(new_tokens)] * self.num_streams
        num_pages = (kv_rows + self.page_rows - 1) // self.page_rows
        host = torch.zeros(3, len(new_tokens) + 1, dtype=torch.int32, pin_memory=True)
        q_starts, page_starts, last_page_rows = host[0], host[1], host[2, 1:]
        q_starts[1:] = torch.tensor(new_tokens).cumsum(0) * self.num_streams
        page_starts[1:] = num_pages.cumsum(0)
        last_page_rows[:] = kv_rows - (num_pages - 1) * self.page_rows

        starts = page_starts.to(self.device, non_blocking=True)
        entries = torch.arange(int(page_starts[-1]), dtype=torch.int32, device=self.device)
        requests = torch.searchsorted(starts[1:], entries, right=True)
        pages = batch.page_table[requests, entries - starts[requests]]

        self.plan_copied.synchronize()  # a wrapper stages every plan in the same pinned buffer
        self.wrapper.plan(
            q_starts,
            page_starts,
            pages,
            last_page_rows,
            self.num_heads,
            self.num_kv_heads,
            self.head_dim,
            self.page_rows,
            causal=True,
            q_data_type=self.dtype,
        )
        self.plan_copied.record()

"""What all backends share: a batch described in rows, eagerly and under decode graphs.

A page of `page_size` wide slots is also a page of `page_size * n` rows, so the scheduler's page
numbers serve unchanged. Prefill graphs stop for attention, and so take the eager path.
"""

from __future__ import annotations

import abc
import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch

from sglang.srt.scale_seq.attention.window import WindowLayers
from sglang.srt.scale_seq.compat.attention import AttentionBackend
from sglang.srt.scale_seq.facts import slot_bytes
from sglang.srt.scale_seq.kernels.page_table import fill_page_table
from sglang.srt.scale_seq.kernels.paged_attention import WIDE, Layout
from sglang.srt.scale_seq.kernels.rotate_and_store import rotate_and_store

if TYPE_CHECKING:
    from sglang.srt.layers.radix_attention import RadixAttention
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.scale_seq.model.layer import RowAttention

# K and V: [pages, page rows, kv_heads, head_dim], unless a backend has a layout of its own
Cache = tuple[torch.Tensor, torch.Tensor]
# What a layer's K and V were divided by as they were stored in FP8: float32, [2]
Scales = torch.Tensor | None
# Takes Q [rows, heads, head_dim], a layer's cache, the output to fill, and any `Scales`. A backend
# that can cascade returns the log of each softmax's denominator, [heads, rows].
Attend = Callable[..., Any]


@dataclass(frozen=True)
class RowBatch:
    """One step's attention. The tensors are int32, and a sequence's queries are its last rows."""

    page_table: torch.Tensor  # [sequences, pages]
    kv_rows: torch.Tensor  # [sequences]
    q_starts: torch.Tensor  # [sequences + 1]
    max_q_rows: int
    window_rows: int | None = None  # the last keys that a query sees, its own included
    packed_rows: int | None = None  # of a cascade's prefixes: the rows in a query, as more heads

    def bind(self, kernel: Attend, **options: Any) -> Attend:
        """Hand the batch to a kernel of ours, which sees packed rows as the heads that they are."""
        fields = {name: value for name, value in vars(self).items() if name != "packed_rows"}
        return functools.partial(kernel, **fields, **options)

    def first(self, num_sequences: int) -> RowBatch:
        return replace(
            self,
            page_table=self.page_table[:num_sequences],
            kv_rows=self.kv_rows[:num_sequences],
            q_starts=self.q_starts[: num_sequences + 1],
        )


class RowBackend(AttentionBackend):
    # For `paged_attention`.
    layout: Layout | None = None
    wide_tiling = WIDE

    def __init__(self, runner: ModelRunner) -> None:
        super().__init__()
        config, tp_size = runner.model_config, runner.server_args.tp_size
        self.device = torch.device(runner.device)
        self.num_streams = config.rows_per_token
        self.step_rows = self.num_streams  # a request's queries in a decode step
        self.num_heads = config.num_attention_heads // tp_size
        self.num_kv_heads, self.head_dim = config.get_num_kv_heads(tp_size), config.head_dim
        self.dtype = self.query_dtype = runner.dtype
        self.kv_cache_dtype = runner.kv_cache_dtype
        self.page_size, self.page_rows = runner.page_size, runner.page_size * self.num_streams
        self.deterministic = runner.server_args.enable_deterministic_inference
        self.token_to_kv_pool = runner.token_to_kv_pool
        self.req_to_token_pool = runner.req_to_token_pool
        self.slot_bytes = slot_bytes(config, tp_size, self.kv_cache_dtype)
        pool = getattr(self.token_to_kv_pool, "full_kv_pool", self.token_to_kv_pool)
        if pool.head_num * pool.head_dim * self.kv_cache_dtype.itemsize != self.slot_bytes:
            raise RuntimeError(f"{type(pool).__name__} has no wide slots")
        window = getattr(config, "row_window", None)  # a draft has none
        self.window = WindowLayers(self, window) if window else None
        self.attend_last: Attend | None = None

    @abc.abstractmethod
    def plan(self, batch: RowBatch) -> Attend:
        """Do once what every layer needs. It may run inside a graph, so it never syncs."""

    def plan_step(self, batch: RowBatch, cascade: bool) -> Attend:
        """As `plan`, for a decode step."""
        return self.plan(batch)

    def plan_eagerly(self, batch: RowBatch, forward_batch: ForwardBatch) -> Attend:
        """For a prefill, or a decode step that has no graph."""
        cascade = forward_batch.forward_mode.is_decode() and self.chooses_cascade(batch)
        return self.plan_step(batch, cascade)

    def plan_last_layer(self, batch: RowBatch) -> Attend | None:
        """Only the last stream leaves that layer, so a backend may have a quicker way for it."""
        return None

    def plan_graph_step(self, cascade: bool) -> None:
        """Plan the batch that `init_forward_metadata_out_graph` has copied."""
        self.attend, self.attend_last = self.plan_step(self.graph_batch, cascade), None
        if self.window:
            self.window.plan_in_graph()

    def chooses_cascade(self, batch: RowBatch) -> bool:
        """For a decode step that has no graph."""
        return False

    def slots(self, layer_id: int) -> tuple[torch.Tensor, torch.Tensor]:
        """A layer's K and V, [slots, n, kv_heads, head_dim], once the host cache has loaded it."""
        shape = (-1, self.num_streams, self.num_kv_heads, self.head_dim)
        k, v = self.token_to_kv_pool.get_kv_buffer(layer_id)
        return k.view(shape), v.view(shape)

    def pages(self, layer_id: int) -> Cache:
        shape = (-1, self.page_rows, self.num_kv_heads, self.head_dim)
        k, v = self.token_to_kv_pool.get_kv_buffer(layer_id)
        return k.view(shape), v.view(shape)

    def store(
        self,
        layer: RowAttention,
        qkv: torch.Tensor,  # [rows, heads + 2 * kv_heads, head_dim]
        rotations: torch.Tensor,
        forward_batch: ForwardBatch,
    ) -> torch.Tensor:
        """Apply the norms and RoPE, write K and V to the pass's slots, and return Q."""
        layer_id = layer.attn.layer_id
        return rotate_and_store(
            qkv,
            (layer.q_norm.weight, layer.k_norm.weight),
            layer.q_norm.variance_epsilon,
            rotations,
            self.slots(layer_id),
            self.new_slots(layer_id, forward_batch),
            self.query_dtype,
            layer.attn.kv_scales,
        )

    def new_slots(self, layer_id: int, forward_batch: ForwardBatch) -> torch.Tensor:
        """Which of a layer's slots take this pass's tokens."""
        if self.window and layer_id in self.window.layers:
            return self.window.own_slots(forward_batch.out_cache_loc)
        return forward_batch.out_cache_loc

    def describe(self, forward_batch: ForwardBatch) -> RowBatch:
        new_rows = [self.step_rows] * forward_batch.batch_size
        if not forward_batch.forward_mode.is_decode():
            new_rows = [
                int(count) * self.num_streams for count in forward_batch.extend_seq_lens_cpu
            ]
        batch = self._allocate(new_rows, max(forward_batch.seq_lens_cpu.tolist()))
        self.fill(batch, forward_batch)
        return batch

    def init_forward_metadata(self, forward_batch: ForwardBatch) -> None:
        batch = self.describe(forward_batch)
        self.attend = self.plan_eagerly(batch, forward_batch)
        self.attend_last = self.plan_last_layer(batch)
        if self.window:
            self.window.plan_eagerly(batch, forward_batch)

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        longest = min(self.req_to_token_pool.req_to_token.shape[1], self.token_to_kv_pool.size)
        self.graph_buffers = self._allocate([self.step_rows] * max_bs, longest)
        if self.window:
            self.window.allocate_for_graphs(self.graph_buffers)

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def init_forward_metadata_out_graph(
        self, forward_batch: ForwardBatch, in_capture: bool = False
    ) -> None:
        """Copy out of the scheduler's tables, which may change while the graph runs."""
        self.graph_batch = self.graph_buffers.first(forward_batch.batch_size)
        self.fill(self.graph_batch, forward_batch)
        if self.window:
            self.window.copy_before_graph(forward_batch)

    def init_forward_metadata_in_graph(self, forward_batch: ForwardBatch) -> None:
        self.plan_graph_step(self.capturing_cascade)

    def forward_extend(
        self,
        q: torch.Tensor,  # [tokens, n * heads * head_dim]
        k: None,  # the model has stored K and V already
        v: None,
        layer: RadixAttention,
        forward_batch: ForwardBatch,
        save_kv_cache: bool = False,
    ) -> torch.Tensor:
        out = getattr(forward_batch, "_attn_output", None)  # a prefill graph's own buffer
        if out is None:
            out = torch.empty_like(q, dtype=self.dtype)
        rows = (-1, self.num_heads, self.head_dim)
        scales = () if layer.kv_scales is None else (layer.kv_scales,)  # only with an FP8 pool
        attend = (layer.is_last and self.attend_last) or self.attend
        if self.window and layer.layer_id in self.window.layers:
            attend = self.window.attend
        attend(q.view(rows), self.pages(layer.layer_id), out.view(rows), *scales)
        return out

    forward_decode = forward_extend

    def _allocate(self, new_rows: list[int], max_tokens: int) -> RowBatch:
        """Buffers for requests with these many queries. Each launch delays a first token."""
        options: dict[str, Any] = {"dtype": torch.int32, "device": self.device}
        starts = [0, *itertools.accumulate(new_rows)]
        q_starts = torch.tensor(starts, dtype=torch.int32, pin_memory=self.device.type == "cuda")
        return RowBatch(
            torch.zeros(len(new_rows), -(-max_tokens // self.page_size), **options),
            torch.empty(len(new_rows), **options),
            q_starts.to(self.device, non_blocking=True),
            max(new_rows),
        )

    def fill(
        self,
        batch: RowBatch,
        forward_batch: ForwardBatch,
        reach: int | None = None,
        to_pool: torch.Tensor | None = None,
    ) -> None:
        """Write the batch's pages and lengths. See `fill_page_table` for a window's arguments."""
        fill_page_table(
            batch.page_table,
            batch.kv_rows,
            self.req_to_token_pool.req_to_token,
            forward_batch.req_pool_indices,
            forward_batch.seq_lens,
            self.page_size,
            self.num_streams,
            None if reach is None else (batch.q_starts, reach),
            to_pool,
        )

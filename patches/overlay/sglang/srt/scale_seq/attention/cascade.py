"""Cascade attention: a prefix that decoding requests share is read once for all of them.

The device finds the shared prefixes in the page table, so no step waits for the host. Each batch
size has a plain graph and a cascade graph, and both are right for any batch. The host picks one
by what the device found two steps ago, which has long arrived and is the same on every rank.
"""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from sglang.srt.scale_seq import switches
from sglang.srt.scale_seq.attention.base import Attend, Cache, RowBackend, RowBatch
from sglang.srt.scale_seq.kernels.cascade_pack import Packing, merge_prefix, pack_queries
from sglang.srt.scale_seq.kernels.shared_prefix import find_shared_prefixes

if TYPE_CHECKING:
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch
    from sglang.srt.model_executor.model_runner import ModelRunner

logger = logging.getLogger(__name__)

MAX_REQUESTS = 256  # the search compares every pair
_TILE_QUERIES = 128
_MAX_PARTS = 8
_STEPS_BEHIND = 2


def plan_cascade(
    plan: Callable[[RowBatch], Attend],
    batch: RowBatch,
    leaders: torch.Tensor,
    depths: torch.Tensor,
    page_rows: int,
    num_kv_heads: int,
    num_parts: int,
    tile_requests: int,
) -> Attend:
    """Split a decode batch into its shared prefixes and each request's tail.

    FA3 is fastest under a causal mask, which hides nothing from a sequence's only query. So up to
    `tile_requests` readers of a prefix are one query, with their rows as more heads. So few tiles
    would leave most of the GPU idle, so each prefix is cut into `num_parts` sequences.
    """
    num_requests, num_pages = batch.page_table.shape
    device, most_sequences = depths.device, num_parts * num_requests
    columns = torch.arange(num_pages, device=device)

    def pages_from(table: torch.Tensor, first_pages: torch.Tensor) -> torch.Tensor:
        return table.gather(-1, (columns + first_pages[:, None]).clamp(max=num_pages - 1))

    keys, order = torch.sort(leaders.long() * (num_pages + 1) + depths, stable=True)
    seats = (
        torch.arange(num_requests, device=device) - torch.searchsorted(keys, keys)
    ) % tile_requests
    tiles = seats.eq(0).cumsum(0) - 1
    # A tile's parts follow one another. The shape is fixed, so spare sequences have no query.
    sequences = torch.arange(most_sequences + 1, device=device)
    q_starts = sequences.minimum((tiles[-1] + 1) * num_parts)
    firsts = order[
        torch.searchsorted(tiles, sequences[:-1] // num_parts).clamp(max=num_requests - 1)
    ]
    parts, depth = sequences[:-1] % num_parts, depths[firsts] * q_starts.diff()
    first_pages = depth * parts // num_parts
    prefixes = RowBatch(
        page_table=pages_from(batch.page_table[firsts], first_pages),
        kv_rows=((depth * (parts + 1) // num_parts - first_pages) * page_rows).int(),
        q_starts=q_starts.int(),
        max_q_rows=1,
        packed_rows=tile_requests * batch.max_q_rows,
    )
    tails = replace(
        batch,
        page_table=pages_from(batch.page_table, depths),
        kv_rows=batch.kv_rows - depths * page_rows,
    )
    places = torch.empty_like(order).scatter_(0, order, tiles * tile_requests + seats)
    packing = Packing(places, depths, num_parts, tile_requests)
    attend_prefixes, attend_tails = plan(prefixes), plan(tails)

    def attend(q: torch.Tensor, cache: Cache, out: torch.Tensor, *scales: torch.Tensor) -> None:
        packed = pack_queries(q, num_kv_heads, packing)
        prefix_out = torch.empty_like(packed, dtype=out.dtype)
        prefix_lse = attend_prefixes(packed, cache, prefix_out, *scales)
        tail_lse = attend_tails(q, cache, out, *scales)
        merge_prefix(out, tail_lse, prefix_out, prefix_lse, num_kv_heads, packing)

    return attend


class CascadeBackend(RowBackend):
    """A backend whose `plan` takes any `RowBatch` and whose `Attend` returns the denominators."""

    # A layer. Below this, the L2 cache serves repeated reads faster than a second pass and a merge.
    min_saved_bytes = 320 * 2**20

    def __init__(self, runner: ModelRunner) -> None:
        super().__init__(runner)
        self.num_sms = torch.cuda.get_device_properties(self.device).multi_processor_count
        mode = switches.cascade_mode()
        shares_pages = not runner.server_args.disable_radix_cache
        self.may_cascade = mode != "off" and shares_pages and not self.deterministic
        if self.window:  # only the other layers cascade
            self.may_cascade &= len(self.window.layers) < runner.model_config.num_hidden_layers
        page_bytes = 2 * self.slot_bytes * self.page_size
        self.min_saved_pages = 0 if mode == "on" else self.min_saved_bytes / page_bytes
        self.cascade_pays = mode == "on"
        self.has_announced = False
        self.leaders, self.depths = torch.zeros(
            2, MAX_REQUESTS, dtype=torch.int32, device=self.device
        )
        # What recent steps would have saved, oldest first. The device writes it to the host.
        self.findings = deque(
            (torch.zeros(MAX_REQUESTS, dtype=torch.int32, pin_memory=True), torch.cuda.Event())
            for _ in range(_STEPS_BEHIND)
        )

    def can_cascade(self, num_requests: int) -> bool:
        return self.may_cascade and 2 <= num_requests <= MAX_REQUESTS

    def chooses_cascade(self, batch: RowBatch) -> bool:
        self._survey(batch)
        return self.cascade_pays

    def init_forward_metadata_out_graph(
        self, forward_batch: ForwardBatch, in_capture: bool = False
    ) -> None:
        super().init_forward_metadata_out_graph(forward_batch, in_capture)
        self._survey(self.graph_batch, announce=not in_capture)

    def plan_step(self, batch: RowBatch, cascade: bool) -> Attend:
        size = len(batch.kv_rows)
        if not (cascade and self.can_cascade(size)):
            return self.plan(batch)
        leaders, depths = self.leaders[:size], self.depths[:size]
        queries = self.step_rows * self.num_heads // self.num_kv_heads  # a request's, for a KV head
        tile_requests = max(_TILE_QUERIES // queries, 1)
        tiles = -(-size // tile_requests) * -(-queries // _TILE_QUERIES)
        num_parts = min(max(self.num_sms // (tiles * self.num_kv_heads), 1), _MAX_PARTS)
        return plan_cascade(
            self.plan,
            batch,
            leaders,
            depths,
            self.page_rows,
            self.num_kv_heads,
            num_parts,
            tile_requests,
        )

    def _survey(self, batch: RowBatch, announce: bool = True) -> None:
        """Search this batch, and set `cascade_pays` by the oldest search."""
        if not self.can_cascade(len(batch.kv_rows)):
            return
        saved_pages, written = self.findings[0]
        self.findings.rotate(-1)
        written.synchronize()  # the scheduler has already read that step's tokens
        num_saved = int(saved_pages.sum())
        self.cascade_pays = num_saved >= self.min_saved_pages
        if announce and num_saved and self.cascade_pays and not self.has_announced:
            logger.info("Hidden Decoding: cascade attention is reading shared prefixes once.")
            self.has_announced = True
        find_shared_prefixes(
            batch.page_table,
            batch.kv_rows,
            self.page_rows,
            self.step_rows,
            self.leaders,
            self.depths,
            saved_pages.zero_(),
        )
        written.record()

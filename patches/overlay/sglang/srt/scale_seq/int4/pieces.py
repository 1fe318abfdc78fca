"""A pass that is bound by compute unpacks its KV for a faster kernel, a piece at a time.

A piece is of bounded size, and comes out of the memory for activations and not out of the pool.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from sglang.srt.scale_seq.attention.base import Attend, Cache, RowBatch
from sglang.srt.scale_seq.int4.read_kernels import unpack_pages
from sglang.srt.scale_seq.kernels.paged_attention import Layout

_MIN_READS = 3  # of a page, by tiles of queries, for which unpacking it pays


@dataclass(frozen=True)
class Pieces:
    layout: Layout
    plan_packed: Callable[[RowBatch], Attend]
    plan_unpacked: Callable[[RowBatch, bool], Attend]  # with a causal mask, or with none
    long_rows: int  # the fewest queries for which unpacking pays
    piece_pages: int

    def plan(self, batch: RowBatch, q_rows: Sequence[int], kv_rows: Sequence[int]) -> Attend:
        """The lengths are the batch's, as the host has them. The result returns no denominators."""
        starts, parts = [0, *itertools.accumulate(q_rows)], list[tuple[slice, Attend]]()
        runs = itertools.groupby(range(len(q_rows)), lambda i: q_rows[i] >= self.long_rows and ~i)
        for is_long, run in runs:
            first = next(run)
            end = max(run, default=first) + 1
            own = RowBatch(
                batch.page_table[first:end],
                batch.kv_rows[first:end].clone(),  # aligned, or Triton would compile again
                batch.q_starts[first : end + 1] - starts[first],
                max(q_rows[first:end]),
            )
            attend = self._plan_long(own, kv_rows[first]) if is_long else self.plan_packed(own)
            parts.append((slice(starts[first], starts[end]), attend))

        def attend_all(q: torch.Tensor, cache: Cache, out: torch.Tensor) -> None:
            for rows, attend in parts:
                attend(q[rows], cache, out[rows])

        return attend_all

    def _plan_long(self, batch: RowBatch, num_keys: int) -> Attend:
        """One sequence, from its end. The last piece has the keys of all the queries."""
        page_rows, pieces = self.layout.page_rows, list[tuple[torch.Tensor, torch.Tensor, Attend]]()
        size = max(self.piece_pages, -(-batch.max_q_rows // page_rows) + 1)
        for end in range(-(-num_keys // page_rows), 0, -size):
            first = max(end - size, 0)
            num_rows = min(end * page_rows, num_keys) - first * page_rows
            unpacked = RowBatch(
                torch.arange(end - first, dtype=torch.int32, device=batch.kv_rows.device)[None],
                torch.full_like(batch.kv_rows, num_rows),
                batch.q_starts,
                batch.max_q_rows,
            )
            pages = batch.page_table[0, first:end]
            pieces.append((pages, unpacked.kv_rows, self.plan_unpacked(unpacked, not pieces)))

        def attend(q: torch.Tensor, cache: Cache, out: torch.Tensor) -> None:
            lse = None
            for pages, kv_rows, attend_piece in pieces:
                unpacked = unpack_pages(cache, pages, kv_rows, self.layout, q.shape[2], q.dtype)
                if lse is None:
                    lse = attend_piece(q, unpacked, out)
                else:
                    piece_lse = attend_piece(q, unpacked, part := torch.empty_like(out))
                    out.lerp_(part, (piece_lse - lse).sigmoid().T[:, :, None].to(out.dtype))
                    lse = lse.logaddexp(piece_lse)

        return attend

    def plan_prefixes(self, batch: RowBatch, pool_pages: int) -> Attend:
        """A cascade's, if they are read often and fit one piece.

        Only the device knows that, so both kernels are launched, and one of them gets no queries.
        """
        table, size = batch.page_table, min(self.piece_pages, pool_pages)
        lengths = batch.kv_rows // self.layout.page_rows
        table = table * (torch.arange(table.shape[1], device=table.device) < lengths[:, None])
        is_read = table.new_zeros(pool_pages).index_fill_(0, table.flatten().long(), 1)
        counts = is_read.cumsum(0, dtype=torch.int32)  # with page 0, which pads the table
        pays = (counts[-1] <= size) & (lengths.sum() >= _MIN_READS * (counts[-1] - 1))
        places = torch.arange(1, size + 1, dtype=torch.int32, device=table.device)
        pages, kv_rows = (
            torch.searchsorted(counts, places),
            counts[-1] * pays * self.layout.page_rows,
        )
        in_piece = replace(
            batch, page_table=(counts[table] - 1) * pays, q_starts=batch.q_starts * pays
        )
        attend_piece = self.plan_unpacked(in_piece, True)
        attend_pool = self.plan_packed(replace(batch, q_starts=batch.q_starts * ~pays))

        def attend(q: torch.Tensor, cache: Cache, out: torch.Tensor) -> torch.Tensor:
            unpacked = unpack_pages(cache, pages, kv_rows, self.layout, q.shape[2], q.dtype)
            return torch.where(pays, attend_piece(q, unpacked, out), attend_pool(q, cache, out))

        return attend

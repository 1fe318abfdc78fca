"""The defaults whose cost follows rows. All sizes that come out are in tokens or in requests."""

from __future__ import annotations

from typing import NamedTuple

_PAGE_ROWS = 128  # one tile of keys, which FA3 then loads in one piece
# Longer prefills keep the GPU busy without a graph, and would only pay for its padding.
_PREFILL_GRAPH_ROWS = (*range(32, 256, 32), *range(256, 2049, 128))
_MAX_DECODE_GRAPH_ROWS = 2048
_DOUBLING_ROWS = 256  # up to here, a GEMM is faster padded to a power of two rows
_MAX_DECODE_GRAPH_REQUESTS = 256
_MAX_DEFAULT_REQUESTS = 2048
_MIN_ACTIVATION_ROWS = 2048
# What sglang gives a plain model's forward pass in tokens, on cards below so many GiB.
_FORWARD_ROWS = {35: 2048, 60: 4096, 160: 8192, float("inf"): 16384}
_FORWARD_ROWS_ON_CPU = 4096


class Budgets(NamedTuple):
    num_streams: int
    card_gib: float | None

    @property
    def forward_tokens(self) -> int:
        """Of one forward pass, by default. Twice as many are allowed."""
        if self.card_gib is None:
            return _FORWARD_ROWS_ON_CPU // self.num_streams
        rows = next(rows for below, rows in _FORWARD_ROWS.items() if self.card_gib < below)
        return rows // self.num_streams

    @property
    def page_size(self) -> int:
        """On a GPU."""
        return _PAGE_ROWS // self.num_streams if _PAGE_ROWS % self.num_streams == 0 else 16

    @property
    def running_requests(self) -> int:
        return min(self.forward_tokens, _MAX_DEFAULT_REQUESTS)

    @property
    def largest_decode_graph(self) -> int:
        by_rows = _MAX_DECODE_GRAPH_ROWS // self.num_streams
        return min(by_rows, _MAX_DECODE_GRAPH_REQUESTS, self.forward_tokens // 4)

    def decode_graphs(self) -> list[int]:
        sizes = [1]
        while (size := sizes[-1]) < self.largest_decode_graph:
            doubles = size < 8 or 2 * size * self.num_streams <= _DOUBLING_ROWS
            sizes.append(min(2 * size if doubles else size + 8, self.largest_decode_graph))
        return sizes

    def prefill_graphs(self, largest: int) -> list[int]:
        return sorted({min(-(-rows // self.num_streams), largest) for rows in _PREFILL_GRAPH_ROWS})


def whole_pages(num_tokens: int, page_size: int) -> int:
    return max(num_tokens // page_size, 1) * page_size


def activation_rows(num_tokens: int, num_streams: int) -> int:
    """What sglang's activation reserve must count, if no forward pass has more tokens."""
    return max(num_tokens * num_streams, _MIN_ACTIVATION_ROWS)

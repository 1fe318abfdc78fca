"""What drafts that are models share: their passes, and filling in the KV that they lack.

A draft runs only in steps that speculate. So it costs nothing in a prefill, or while speculation
stands aside, and it reads what it has missed before it next proposes.
"""

from __future__ import annotations

import abc
import functools
import itertools
from typing import TYPE_CHECKING

import torch

from sglang.srt.scale_seq.attention.base import RowBackend, RowBatch
from sglang.srt.scale_seq.speculation.drafts.base import Draft
from sglang.srt.scale_seq.speculation.drafts.files import DraftFiles
from sglang.srt.scale_seq.speculation.drafts.pool import DraftPool
from sglang.srt.scale_seq.speculation.sequences import Sequences

if TYPE_CHECKING:
    from sglang.srt.model_executor.model_runner import ModelRunner

_CATCH_UP_TOKENS = 4096  # in one pass


class ModelDraft(Draft):
    catch_up_cost = 2.0
    lead: int  # the pass at a position reads the token this far ahead
    redone: int  # the last positions, which a step may have left with wrong KV or none
    window: int | None = None  # the last keys that a query sees

    def __init__(self, files: DraftFiles, runner: ModelRunner) -> None:
        self.files, self.runner = files, runner
        self.is_behind = False

    @abc.abstractmethod
    def run(
        self,
        tokens: torch.Tensor,
        positions: torch.Tensor,
        slots: torch.Tensor,
        previous: torch.Tensor | None,
    ) -> torch.Tensor:
        """One pass, to a state a token. `previous` are the states that chose drafted `tokens`."""

    @abc.abstractmethod
    def choose(self, states: torch.Tensor) -> torch.Tensor:
        """The likeliest token after each state."""

    def allocate(self, sequences: Sequences) -> None:
        super().allocate(sequences)
        self.pool = DraftPool(self.files, self.runner)
        self.has_kv = sequences.slots.new_zeros(self.pool.num_slots, dtype=torch.bool)

    def pool_tensors(self) -> list[torch.Tensor]:
        return [self.pool.kv, self.has_kv]

    @functools.cached_property
    def backend(self) -> RowBackend:
        return self.pool.make_backend()

    def propose(self, rows: torch.Tensor, lengths: torch.Tensor, count: int) -> torch.Tensor:
        sequences, pages, column = self.sequences, self._pages(rows), rows[:, None]
        starts = torch.arange(len(rows) + 1, dtype=torch.int32, device=rows.device)
        ends = lengths + 1 - self.lead
        positions = sequences.span(ends - self.redone, self.redone)
        exists, positions = positions >= 0, positions.clamp(min=0)
        slots = sequences.slots[column, positions].long() * exists  # slot 0 is padding's
        tokens = sequences.tokens[column, positions + self.lead].long()
        self._plan(pages, ends, starts * self.redone, self.redone)
        states = self.run(tokens.flatten(), positions.flatten(), slots.flatten(), None)
        states = states[self.redone - 1 :: self.redone].contiguous()
        proposed = [self.choose(states)]
        for _ in range(count - 1):
            self._plan(pages, ends + 1, starts, 1)
            states = self.run(proposed[-1], ends, sequences.slots[rows, ends].long(), states)
            proposed.append(self.choose(states))
            ends = ends + 1
        chain = sequences.slots[column, sequences.span(lengths, count + 1)]
        self.has_kv.index_fill_(0, chain.flatten().long(), True)
        return torch.stack(proposed, dim=1)

    def skip(self, slots: torch.Tensor) -> None:
        self.has_kv.index_fill_(0, slots.long(), False)
        self.is_behind = True

    def catch_up(self, rows: torch.Tensor, lengths: torch.Tensor) -> None:
        if not self.is_behind:
            return
        self.is_behind = False
        ends = lengths.tolist()  # the only wait for the device
        slots = self.sequences.slots[rows, : max(ends)].long()
        held = self.has_kv[slots].int().cumprod(-1).sum(-1).tolist()
        spans = [
            (row, range(max(first - self.redone, 0), end))
            for row, first, end in zip(rows.tolist(), held, ends, strict=True)
            if first < end
        ]
        while spans:
            share = max(_CATCH_UP_TOKENS // len(spans), 1)
            self._read([(row, span[:share]) for row, span in spans])
            spans = [(row, span[share:]) for row, span in spans if span[share:]]

    def _read(self, spans: list[tuple[int, range]]) -> None:
        """Fill the KV of these positions, in each of these requests."""
        sequences = self.sequences
        tensor = functools.partial(torch.tensor, device=sequences.slots.device)
        sizes = [len(span) for _, span in spans]
        owners = tensor([row for row, span in spans for _ in span])
        positions = tensor([position for _, span in spans for position in span])
        slots = sequences.slots[owners, positions].long()
        self._plan(
            self._pages(tensor([row for row, _ in spans])),
            tensor([span.stop for _, span in spans]),
            tensor([0, *itertools.accumulate(sizes)], dtype=torch.int32),
            max(sizes),
        )
        self.run(sequences.tokens[owners, positions + self.lead].long(), positions, slots, None)
        self.has_kv.index_fill_(0, slots, True)

    def _pages(self, rows: torch.Tensor) -> torch.Tensor:
        page_size = self.runner.page_size
        first_slots = self.sequences.slots[:, : self.sequences.longest : page_size]
        return (first_slots.index_select(0, rows) // page_size).int()

    def _plan(
        self, pages: torch.Tensor, ends: torch.Tensor, starts: torch.Tensor, widest: int
    ) -> None:
        self.backend.attend = self.backend.plan(
            RowBatch(pages, ends.int(), starts, widest, self.window)
        )

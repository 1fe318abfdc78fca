"""What the worker asks of a draft."""

from __future__ import annotations

import abc

import torch

from sglang.srt.scale_seq.speculation.sequences import Sequences


class Draft(abc.ABC):
    # Estimates in plain decode steps of one request, for `Pacing`.
    token_cost = 0.0
    catch_up_cost = 0.0
    sequences: Sequences

    def allocate(self, sequences: Sequences) -> None:
        """Called once the target has its pool, and before any graph is captured."""
        self.sequences = sequences

    @abc.abstractmethod
    def propose(self, rows: torch.Tensor, lengths: torch.Tensor, count: int) -> torch.Tensor:
        """The tokens after each request's newest, [requests, count]. It may run in a graph."""

    def skip(self, slots: torch.Tensor) -> None:  # noqa: B027 - only some drafts keep state
        """The target has filled these slots without the draft."""

    def catch_up(self, rows: torch.Tensor, lengths: torch.Tensor) -> None:  # noqa: B027
        """Called before `propose`, outside any graph."""

    def forget(self, slots: torch.Tensor) -> None:
        """The target's KV has come into these slots without a pass of the target."""
        self.skip(slots)

    def pool_tensors(self) -> list[torch.Tensor]:
        """Those that `allocate` made. Zeros in them are a valid state."""
        return []

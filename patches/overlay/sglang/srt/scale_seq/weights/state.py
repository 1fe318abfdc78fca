"""Which weights the server lacks, by the names that a trainer sends them under."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from sglang.srt.scale_seq.rules.checkpoint import HEAD, table_names, tensor_shapes

if TYPE_CHECKING:
    from sglang.srt.model_executor.model_runner import ModelRunner

logger = logging.getLogger(__name__)

_MAX_NAMED = 8


class WeightState:
    """Every rank has one, and they all agree."""

    def __init__(self, config: Any, has_dummies: bool) -> None:
        tied = {HEAD} if config.tie_word_embeddings else set()
        self.names = set(tensor_shapes(config)) - tied
        self.extra_tables = set(table_names(config)[1:])
        self.is_released = False
        self.num_changes = 0
        self.missing: set[str] = set()
        self.snapshot: dict[str, str] | None = None  # the checker's digests
        self._cause = ""
        self._dummies = set(self.names) if has_dummies else set()
        self._sent: set[str] = set()  # since the last full round
        self._has_warned = False

    def lose(self, names: Iterable[str], cause: str) -> None:
        """`cause` follows "after"."""
        if lost := self.names.intersection(names):
            self.missing |= lost
            self.num_changes += 1
            self._cause = cause

    def receive(self, names: Iterable[str]) -> None:
        received = set(names)
        self.missing -= received
        self.num_changes += 1
        self._dummies -= received
        self._sent |= received

    def close_round(self) -> None:
        """Only a request shows that the tables are not in a bucket yet to come."""
        if not self._sent or not self.names - self.extra_tables <= self._sent:
            return
        left_out, self._sent = self.extra_tables - self._sent, set()
        self.lose(left_out & self._dummies, "a start with --load-format dummy")
        if left_out and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "Hidden Decoding: the trainer sent every tensor but %s. Unless it has frozen "
                "these tables, the server's model is no longer the trainer's; send them too.",
                ", ".join(sorted(left_out)),
            )

    def gap(self) -> str | None:
        """Why the weights are not whole."""
        if not self.missing:
            return None
        named = ", ".join(sorted(self.missing)[:_MAX_NAMED])
        more = len(self.missing) - _MAX_NAMED
        rest = f" and {more} more tensors" if more > 0 else ""
        return f"the weights are not whole after {self._cause}; send {named}{rest}."


def weights_of(runner: ModelRunner) -> WeightState | None:
    """None for any other model."""
    return getattr(runner, "scale_seq_state", None)

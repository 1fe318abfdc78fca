"""Whether the weights are one whole set, by the names that a trainer sends them under.

An update is the calls between `begin_weight_update` and `end_weight_update`. Where a release has
neither, it is the calls with no request between them. Either way it is over once it has brought
every tensor.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, Any

from sglang.srt.scale_seq import switches
from sglang.srt.scale_seq.rules.checkpoint import FIRST_TABLE, HEAD, table_names, tensor_shapes

if TYPE_CHECKING:
    from sglang.srt.model_executor.model_runner import ModelRunner

_MAX_NAMED = 8
_REFUSED = "an update of which a part was refused"
_NEW_FIRST_TABLE = (
    f"a change of {FIRST_TABLE} (if the other tables are frozen, launch with "
    f"{switches.EXTRA_TABLES}=frozen)"
)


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
        self._in_session = False
        self._sent: set[str] = set()  # by the update that is under way
        self._refused: set[str] = set()  # in it, and not sent again
        self._is_partial = False  # whether the last accepted call left tensors to come
        # The tables that follow the first: those still to come, and those that came ahead of it.
        self._tables_due: set[str] = set()
        self._tables_ahead: set[str] = set()
        self._dummy_tables = set(self.extra_tables) if has_dummies else set()

    def lose(self, names: Iterable[str], cause: str) -> None:
        """`cause` follows "after"."""
        if lost := self.names.intersection(names):
            self._cause = self._cause if lost <= self.missing else cause
            self.missing |= lost
            self.num_changes += 1

    def receive(self, names: Iterable[str], changes_first_table: bool) -> None:
        received = self.names.intersection(names)
        self.num_changes += 1
        self.missing -= received
        self._refused -= received
        self._sent |= received
        self._follow_tables(received, changes_first_table)
        self.lose(self._refused, _REFUSED)
        self._is_partial = self._sent != self.names
        if not self._is_partial:
            self._sent = set()

    def refuse(self, names: Collection[str] | None) -> None:
        """A call has changed nothing. `names` is None if they could not be read."""
        self._refused |= self.names - self._sent if names is None else self.names & set(names)
        if self._sent:
            self.lose(self._refused, _REFUSED)

    def begin_session(self) -> None:
        self._in_session, self._sent, self._refused = True, set(), set()

    def end_session(self) -> str | None:
        """Why the update has failed, if it has."""
        has_failed = bool(self._refused)
        self._in_session, self._sent, self._refused = False, set(), set()
        if not has_failed:
            return None
        return self.gap() or "the update was refused, and has changed no weight."

    def admit_request(self) -> str | None:
        """Why no request can be answered now."""
        if not self._in_session:
            self._sent, self._refused = set(), set()
        return self.gap()

    def gap(self) -> str | None:
        """Why the weights are not whole."""
        if self.missing:
            named = ", ".join(sorted(self.missing)[:_MAX_NAMED])
            more = len(self.missing) - _MAX_NAMED
            rest = f" and {more} more tensors" if more > 0 else ""
            return f"the weights are not whole after {self._cause}; send {named}{rest}."
        if self._in_session and self._sent:
            return "an update is under way; try again after its end_weight_update."
        return None

    def after_refusal(self) -> str:
        """What a refused call's reply says of the weights."""
        if gap := self.gap():
            return f"This call has changed no weight. Requests get HTTP 503, as {gap}"
        if self.is_released or self._is_partial:
            return "This call has changed no weight."
        return "The old weights are still serving."

    def _follow_tables(self, received: set[str], changes_first_table: bool) -> None:
        """A trainer that was written for Qwen3 does not know the extra tables."""
        tables = received & self.extra_tables
        self._dummy_tables -= tables
        if FIRST_TABLE not in received:
            self._tables_ahead |= tables - self._tables_due
            self._tables_due -= tables
            return
        self._tables_due = self.extra_tables - tables - self._tables_ahead
        self._tables_ahead = set()
        self.lose(self._dummy_tables, "a start with --load-format dummy")
        if changes_first_table and not switches.extra_tables_are_frozen():
            self.lose(self._tables_due, _NEW_FIRST_TABLE)


def weights_of(runner: ModelRunner) -> WeightState | None:
    """None for any other model."""
    return getattr(runner, "scale_seq_state", None)

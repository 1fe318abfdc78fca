"""Our state on sglang's objects: one typed object for each, under one attribute."""

from __future__ import annotations

import asyncio
from collections import deque
from dataclasses import dataclass, field
from typing import Any, TypeVar

_State = TypeVar("_State")


def state_of(owner: Any, kind: type[_State]) -> _State:
    """It is made at its first use."""
    state: _State | None = getattr(owner, "scale_seq_state", None)
    if state is None:
        state = owner.scale_seq_state = kind()
    return state


@dataclass
class PendingTurn:
    """What a turn changes in its session."""

    displaced: Any  # the entry of an earlier turn with the same rid
    replaced: list[Any]  # the branches that `replace` is to remove


@dataclass
class RequestState:
    pending_turn: PendingTurn | None = None  # until the turn is queued or refused
    score_from: int | None = None  # `logprob_start_len`, while it is hidden from sglang
    # The prompt's hidden states so far, by the number of retractions before their prefill.
    prompt_states: dict[int, list[Any]] = field(default_factory=dict)


@dataclass
class PrefillBatchState:
    """Of the `PrefillAdder` that is filling the batch."""

    chunk_tokens: int = 0  # sglang's own budget. It is 0 until a request has joined.
    limit_tokens: int = 0  # what interleaving has lowered it to


@dataclass
class SessionState:
    lora_id: str | None = None  # of the adapter that computed its KV
    latest_rid: str | None = None  # of the last turn that was queued, whether or not it finished


@dataclass
class SchedulerState:
    held: deque[Any] = field(default_factory=deque)  # an update, and the messages behind it
    page_guard: Any = None
    adapter_digests: dict[str, str] = field(default_factory=dict)


@dataclass
class TokenizerState:
    streaming_sessions: set[str] = field(default_factory=set)
    disk_update: asyncio.Lock = field(default_factory=asyncio.Lock)
    has_retracted: bool = False  # in the pause that is under way

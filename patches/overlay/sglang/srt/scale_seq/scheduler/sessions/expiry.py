"""With several ranks, the first one's clock closes a session, by a message that all receive.

sglang lets each rank read its own, so one could refuse a turn that another runs and waits in.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from sglang.srt.distributed.parallel_state import get_world_group
from sglang.srt.managers.io_struct import CloseSessionReqInput

if TYPE_CHECKING:
    from sglang.srt.session.session_controller import SessionController

_INTERVAL_SECONDS = 1


@dataclass
class _Watch:
    controller: SessionController | None = None  # on the first of several ranks
    next_look: float = 0


_watch = _Watch()


def reap_if_alone(proceed: Callable[[], None], controller: SessionController) -> None:
    world = get_world_group()
    if world.world_size == 1:
        proceed()
    elif world.is_first_rank:
        _watch.controller = controller


def add_closings(proceed: Callable[[], list[Any] | None], receiver: Any) -> list[Any] | None:
    messages = proceed()
    if _watch.controller is None or messages is None or time.monotonic() < _watch.next_look:
        return messages
    _watch.next_look = time.monotonic() + _INTERVAL_SECONDS
    closings = [
        CloseSessionReqInput(session_id=session.session_id)
        for session in _watch.controller.sessions.values()
        if (session.close_on_finish or session.is_timed_out()) and not session._inflight
    ]
    return closings + messages

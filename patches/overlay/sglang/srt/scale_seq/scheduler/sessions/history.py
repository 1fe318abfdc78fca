"""What a session remembers of a turn that is refused, aborted in the queue or retracted.

sglang enters a turn in its session first and judges it later, and only the last step of a turn
that runs tells the session that it is over.
"""

from __future__ import annotations

import time
from array import array
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from sglang.srt.managers.io_struct import AbortReq
from sglang.srt.scale_seq.compat.scheduler import (
    HAS_TURN_TREE,
    aborted,
    find_turn,
    turn_entries,
)
from sglang.srt.scale_seq.state import PendingTurn, RequestState, SessionState, state_of

if TYPE_CHECKING:
    from sglang.srt.managers.io_struct import SessionParams, TokenizedGenerateReqInput
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.session.session_controller import Session


def num_kept_tokens(session: Session, parent: Any, params: SessionParams) -> int:
    """How much of the history a turn after `parent` begins with."""
    if parent is None:
        return 0
    # A streaming turn extends its parent's prompt in place, even if it is then aborted.
    num_tokens = session.committed_origin_len or len(parent.origin_input_ids)
    if not params.drop_previous_output:
        output = parent.output_ids[: parent.finished_len]
        num_tokens += min(len(output), parent.sampling_params.max_new_tokens)
    return int(min(num_tokens, params.offset or num_tokens))


def latest_rid(session: Session) -> str | None:
    """Of the last turn that was queued, whether or not it finished."""
    return state_of(session, SessionState).latest_rid


def begin(proceed: Callable[[], Any], session: Session, turn: TokenizedGenerateReqInput) -> Any:
    params, entries = turn.session_params, turn_entries(session)
    if (last := find_turn(session, params.rid)) and last.finished_len is not None:
        del last.output_ids[last.finished_len :]  # one step can add tokens beyond a stop
    pending = PendingTurn(displaced=entries.get(turn.rid), replaced=[])
    if params.replace and HAS_TURN_TREE:
        parent = entries[params.rid]
        pending.replaced, parent.children = parent.children, []
        req = proceed()
        parent.children += pending.replaced
    else:
        req = proceed()
    state_of(req, RequestState).pending_turn = pending
    return req


def enqueue(proceed: Callable[[], None], scheduler: Scheduler, req: Any) -> None:
    """sglang queues a refused request too, cut to one token, and answers it after a step."""
    if not _is_pending(req):
        return proceed()
    if req.to_finish is not None or req.finished():
        _withdraw(req)
        req.session, req.full_untruncated_fill_ids = None, array("q")  # the session's own array
    proceed()
    if pending := _take_pending(req):  # else a full queue has refused it
        for node in pending.replaced:
            _prune(turn_entries(req.session), node)
        state_of(req.session, SessionState).latest_rid = req.rid


def note_abort(sender: Any, output: Any, req: Any) -> None:
    """Every request that ends outside a step is reported with an `AbortReq`."""
    if not isinstance(output, AbortReq) or getattr(req, "session", None) is None:
        return
    if _is_pending(req):
        _withdraw(req)
    elif req.session.streaming:
        if latest_rid(req.session) == req.rid:
            req.session.abort_req()
    elif not req.finished():  # a later turn may go on from it, as from one aborted while it ran
        req.finished_reason = aborted()


def finish(proceed: Callable[[], None], session: Session, req: Any) -> None:
    """sglang also calls this for a turn that it retracts, and would then admit another."""
    if req.finished():
        session.last_active_time = time.monotonic()
        proceed()


def _is_pending(req: Any) -> bool:
    return req.session is not None and state_of(req, RequestState).pending_turn is not None


def _take_pending(req: Any) -> PendingTurn | None:
    state = state_of(req, RequestState)
    pending, state.pending_turn = state.pending_turn, None
    return pending


def _withdraw(req: Any) -> None:
    session, pending = req.session, _take_pending(req)
    if session.streaming:
        session.abort_req()
    elif find_turn(session, req.rid) is req:
        entries = turn_entries(session)
        del entries[req.rid]
        if pending and pending.displaced is not None:
            entries[req.rid] = pending.displaced


def _prune(entries: dict[str, Any], node: Any) -> None:
    """sglang's own way fails on a rid that two turns have had."""
    if node in node.parent.children:
        node.parent.children.remove(node)
    branch = [node]
    while branch:
        node = branch.pop()
        branch += node.children
        node.abort()
        if node.req.rid in entries and entries[node.req.rid] is node:
            del entries[node.req.rid]

"""A turn is judged against its session's history before the session has changed."""

from __future__ import annotations

import logging
from collections.abc import Callable
from http import HTTPStatus
from typing import TYPE_CHECKING, Any

from sglang.srt.managers.io_struct import AbortReq
from sglang.srt.scale_seq.compat.scheduler import find_turn, turn_entries
from sglang.srt.scale_seq.requests.sessions import ONE_AT_A_TIME
from sglang.srt.scale_seq.scheduler.sessions import history
from sglang.srt.scale_seq.state import SessionState, state_of

if TYPE_CHECKING:
    from sglang.srt.managers.io_struct import SessionParams, TokenizedGenerateReqInput
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.session.session_controller import Session

logger = logging.getLogger(__name__)


class _RefusedTurn(ValueError):
    """HTTP 400."""


def receive(
    proceed: Callable[[], None], scheduler: Scheduler, turn: TokenizedGenerateReqInput
) -> None:
    if turn.session_params is None or turn.session_params.id is None:
        return proceed()
    try:
        _prepare(scheduler, turn)
    except _RefusedTurn as error:
        reason = {"type": "abort", "status_code": HTTPStatus.BAD_REQUEST, "message": str(error)}
        refusal = AbortReq(rid=turn.rid, finished_reason=reason)
        scheduler.ipc_channels.send_to_tokenizer.send_output(refusal, turn)
    else:
        proceed()


def _prepare(scheduler: Scheduler, turn: TokenizedGenerateReqInput) -> None:
    params = turn.session_params
    session = scheduler.session_controller.get(params.id)
    if session is None or session.close_on_finish:
        raise _RefusedTurn(
            f"The session {params.id} does not exist, was closed or timed out; open a new one."
        )
    parent = _last_turn(session, turn) if session.streaming else _named_turn(session, params)
    num_kept = history.num_kept_tokens(session, parent, params)
    # sglang drops the BOS of a later turn.
    bos = getattr(scheduler.tokenizer, "bos_token_id", None)
    num_dropped = int(parent is not None and turn.input_ids[0] == bos)
    _fit(scheduler, turn, num_kept, num_dropped)

    num_reusable = num_kept + len(turn.input_ids) - num_dropped - 1
    if turn.return_logprob and turn.logprob_start_len >= 0:
        num_reusable = min(num_reusable, turn.logprob_start_len)
    # Its KV can only grow, and belongs to the adapter of the turn before.
    state = state_of(session, SessionState)
    changes_adapter, state.lora_id = state.lora_id != turn.lora_id, turn.lora_id
    if session.streaming and (num_reusable < num_kept or changes_adapter):
        scheduler.tree_cache.release_session(params.id)


def _last_turn(session: Session, turn: TokenizedGenerateReqInput) -> Any:
    params = turn.session_params
    if turn.sampling_params.n > 1:
        raise _RefusedTurn(ONE_AT_A_TIME)
    for name in ("replace", "drop_previous_output", "offset"):
        if getattr(params, name):
            raise _RefusedTurn(
                f"Streaming sessions do not support {name}; open a session without streaming."
            )
    if session._inflight:
        raise _RefusedTurn(
            "Streaming session already has an active request; wait for its answer, or abort it."
        )
    last_rid = next(iter(turn_entries(session)), None)
    if params.rid and params.rid not in (last_rid, history.latest_rid(session)):
        raise _RefusedTurn(
            f"A streaming session goes on from its last turn, which is not {params.rid}; leave "
            "session_params.rid out, or to branch open a session without streaming."
        )
    return find_turn(session, last_rid)


def _named_turn(session: Session, params: SessionParams) -> Any:
    if params.rid is None:
        return None
    parent = find_turn(session, params.rid)
    if parent is None:
        raise _RefusedTurn(
            f"The session has no turn {params.rid}; give session_params.rid the meta_info.id of "
            "a turn that was neither refused nor replaced."
        )
    if not (parent.finished() or params.replace):
        raise _RefusedTurn(
            f"The turn {params.rid} hasn't finished; wait for its answer, or abort it."
        )
    return parent


def _fit(
    scheduler: Scheduler, turn: TokenizedGenerateReqInput, num_kept: int, num_dropped: int
) -> None:
    """With `--allow-auto-truncate`, cut the new tokens. The history is never cut."""
    longest, num_new = scheduler.max_req_input_len - 1, len(turn.input_ids) - num_dropped
    room = longest - num_kept
    if num_new <= room:
        return
    if room < 1 or not scheduler.server_args.allow_auto_truncate:
        raise _RefusedTurn(
            f"The session's {num_kept} tokens and the turn's {num_new} exceed {longest}, the "
            "longest prompt that fits this server's KV pool and context length. Shorten the "
            "turn, or open a new session."
        )
    logger.warning("Truncating a turn of %d tokens to %d.", num_new, room)
    turn.input_ids = turn.input_ids[: num_dropped + room]

"""What the HTTP process can tell of a session's requests. `ValueError` is HTTP 400."""

from __future__ import annotations

import zlib
from collections.abc import Awaitable, Callable
from numbers import Real
from typing import TYPE_CHECKING, Any

from sglang.srt.scale_seq import values
from sglang.srt.scale_seq.state import TokenizerState, state_of
from sglang.srt.scale_seq.values import TEXT, whole

if TYPE_CHECKING:
    from sglang.srt.managers.io_struct import CloseSessionReqInput, OpenSessionReqInput
    from sglang.srt.managers.tokenizer_manager import TokenizerManager

ONE_AT_A_TIME = (
    "A streaming session takes one prompt with n 1 in a turn; to branch, open a session "
    "without streaming."
)
_SWITCHES = ("replace", "drop_previous_output")


async def open_session(
    proceed: Callable[[], Awaitable[str | None]],
    manager: TokenizerManager,
    request: OpenSessionReqInput,
) -> str | None:
    timeout = request.timeout
    if timeout is not None and not (isinstance(timeout, Real) and float(timeout) >= 0):
        raise ValueError("timeout must be a number of seconds from 0, or left out.")
    opened = await proceed()
    if opened is not None:
        streaming = _streaming_ids(manager)
        (streaming.add if request.streaming else streaming.discard)(opened)
    return opened


def close_session(manager: TokenizerManager, request: CloseSessionReqInput) -> None:
    _streaming_ids(manager).discard(request.session_id)


def check_turn(manager: TokenizerManager, request: Any, num_answers: int) -> None:
    params = getattr(request, "session_params", None)
    if not params:
        return
    if unknown := params.keys() - {"id", "rid", "offset", *_SWITCHES}:
        raise ValueError(f"session_params has no {min(unknown)}; check its spelling.")
    values.check(params, {"id": TEXT, "rid": TEXT, "offset": whole(0)}, "session_params.")
    for name in params.keys() & _SWITCHES:
        if params[name] not in (None, True, False):
            raise ValueError(f"session_params.{name} must be true or false.")
        params[name] = bool(params[name])
    if params.get("id") is None:
        if any(params.get(name) for name in ("rid", "offset", *_SWITCHES)):
            raise ValueError("session_params lacks the id that /open_session gave; add it.")
    elif manager.server_args.disaggregation_mode != "null":
        raise ValueError(
            "Sessions are not supported with --disaggregation-mode, since the prefill server "
            "never sees a turn's output; send the whole prompt."
        )
    elif (num_replicas := manager.server_args.dp_size) > 1:  # only one has the history
        request.routed_dp_rank = zlib.crc32(str(params["id"]).encode()) % num_replicas
    if num_answers > 1:
        _check_branches(manager, params)
    if params.get("replace") and params.get("rid") is None:
        raise ValueError("session_params.replace needs a rid; to start again, open a new session.")


def _check_branches(manager: TokenizerManager, params: dict[str, Any]) -> None:
    """The scheduler meets a batch's turns one by one, and would keep the first."""
    if params.get("id") in _streaming_ids(manager):
        raise ValueError(ONE_AT_A_TIME)
    if params.get("replace"):
        raise ValueError(
            "With session_params.replace, each of several prompts or samples would replace the "
            "others; send one, or leave replace out."
        )


def _streaming_ids(manager: TokenizerManager) -> set[str]:
    return state_of(manager, TokenizerState).streaming_sessions

"""A grammar can leave no token to sample, alone or with `min_new_tokens` or `logit_bias`.

The device gives such a row a stand-in, so the host need not wait for it. When the stand-in comes
back, the grammar or the bias rejects it, and that request alone gets HTTP 400.
"""

from __future__ import annotations

from collections.abc import Callable
from http import HTTPStatus
from typing import Any

from sglang.srt.managers.schedule_batch import FINISH_ABORT
from sglang.srt.scale_seq.requests.sampling import banned_ids

_STAND_IN = 0
_REASON = (
    "No token is allowed here by the grammar (regex, ebnf or schema) together with "
    "min_new_tokens and logit_bias; lower min_new_tokens, or loosen the grammar or the bias."
)


def unmask_rows(logits: Any, sampling: Any) -> None:
    """`logits` is [requests, vocabulary]."""
    if sampling.grammars:
        logits[:, _STAND_IN].masked_fill_(logits.amax(-1).isneginf(), 0)


def unmask_rows_of_sampler(sampler: Any, logits: Any, sampling: Any) -> None:
    unmask_rows(logits, sampling)


def fail_request(
    proceed: Callable[[], Any], processor: Any, request: Any, tokens: int | list[int]
) -> Any:
    earlier = request.to_finish
    result = proceed()
    sampling = request.sampling_params
    if tokens not in (_STAND_IN, [_STAND_IN]) or sampling.max_new_tokens == 0:
        return result
    has_failed = getattr(request.finished_reason, "message", None) == _REASON  # a step ago
    is_rejected = request.to_finish is not earlier or _STAND_IN in banned_ids(sampling.logit_bias)
    if is_rejected and not has_failed:
        _fail(request)
    return result


def _fail(request: Any) -> None:
    """A stream must not show the stand-in, which may have been added to the output already."""
    request.to_finish = FINISH_ABORT(_REASON, HTTPStatus.BAD_REQUEST, "BadRequestError")
    if request.finished():
        request.finished_reason, request.to_finish = request.to_finish, None
    num_kept = len(request.output_ids) - (_STAND_IN in request.output_ids[-1:])
    request.finished_len = max(num_kept, request.send_token_offset)

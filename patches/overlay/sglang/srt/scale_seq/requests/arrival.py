"""The one check of a request, or of a batch, as it arrives."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from sglang.srt.scale_seq.lora import requests as lora
from sglang.srt.scale_seq.parsing.chunks import announced
from sglang.srt.scale_seq.requests import body, fields, large, limits, sessions, tenants
from sglang.srt.scale_seq.requests.pacing import LONG_TEXT
from sglang.srt.scale_seq.states import settings as states
from sglang.srt.scale_seq.values import listed

if TYPE_CHECKING:
    from fastapi import Request

    from sglang.srt.managers.tokenizer_manager import TokenizerManager

# Beyond these, a request would hold the event loop for more than a few hundredths of a second.
_MANY_ANSWERS = 256
_MANY_TOKENS = 2**18
_MANY_STOPS = 1024


def receive(
    proceed: Callable[..., lora.Answers],
    manager: TokenizerManager,
    request: Any,
    http: Request | None,
) -> lora.Answers:
    """This comes before sglang's own checks, which may suggest a flag that is refused."""
    body.note_arrival(may_be_refused=True)
    sent = getattr(http, "_json", None)  # where Starlette keeps what the route has parsed
    sent, route = (sent, http.scope["path"]) if http and isinstance(sent, dict) else ({}, "")
    fields.check_fields(manager, request, route)
    num_prompts, num_samples = fields.check_batch(manager, request)
    sessions.check_turn(manager, request, num_prompts * num_samples)
    states.check_request(request)
    tenants.settle_keys(manager, request, sent, num_prompts)
    lora.settle_names(manager, request, sent, route)

    def serve(part: Any) -> lora.Answers:
        answers = proceed(obj=part)
        return lora.holding(answers, manager, part) if manager.enable_lora else answers

    is_limited = http is not None
    is_large = is_limited and _measure(manager, request, num_prompts, num_samples)
    body.note_arrival(may_be_refused=is_large)
    if is_large or num_samples > large.MOST_SAMPLES:
        answers = large.answers(serve, manager, request, num_samples, is_limited)
    else:
        answers = serve(request)
    has_parser = manager.server_args.reasoning_parser or manager.server_args.tool_call_parser
    return announced(answers) if has_parser else answers


def _measure(manager: TokenizerManager, request: Any, num_prompts: int, num_samples: int) -> bool:
    """Refuse what is past a limit, and say whether the request is large."""
    num_answers = num_prompts * num_samples
    limits.ANSWERS.check(num_answers)
    lengths = [len(text) for text in listed(request.text or "") if isinstance(text, str)]
    limits.check_prompt(manager, max(lengths, default=0))
    limits.BATCH_CHARACTERS.check(sum(lengths))
    samplings = listed(request.sampling_params or {})
    copies = num_answers // len(samplings)
    limits.BIASES.check(copies * sum(len(each.get("logit_bias", ())) for each in samplings))

    num_stops = copies * sum(len(listed(each.get("stop", []))) for each in samplings)
    ids = request.input_ids or []
    num_ids = sum(map(len, ids)) if ids and isinstance(ids[0], list) else len(ids)
    return (
        num_answers > _MANY_ANSWERS
        or sum(lengths) > LONG_TEXT
        or num_ids * num_samples > _MANY_TOKENS
        or num_stops > _MANY_STOPS
        or num_answers * _most_logprobs(manager, request) > limits.LOGPROBS.most
    )


def _most_logprobs(manager: TokenizerManager, request: Any) -> int:
    """Of any one answer, before its length is known. `large.py` counts them exactly."""
    if not any(listed(getattr(request, "return_logprob", False))):
        return 0
    top = max(each if isinstance(each, int) else 0 for each in listed(request.top_logprobs_num))
    named = [len(ids) for ids in request.token_ids_logprob or () if isinstance(ids, list)]
    others = top + max(named, default=len(request.token_ids_logprob or ()))
    return int(manager.max_req_input_len * (1 + others))


def checks_batch_first(proceed: Callable[[], bool]) -> bool:
    """On this path sglang judges every prompt of a batch before it sends any."""
    return True

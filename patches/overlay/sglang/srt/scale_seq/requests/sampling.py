"""A request's `sampling_params`, which sglang hands to the sampler nearly unchecked."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from sglang.srt.scale_seq import values
from sglang.srt.scale_seq.requests import limits
from sglang.srt.scale_seq.values import ABSENT, NUMBER, TEXT, TRUTH, between, each, whole

if TYPE_CHECKING:
    from sglang.srt.managers.tokenizer_manager import TokenizerManager

_LARGEST = 1e30  # still finite in float32 at the lowest temperature
_PARSER: Any = vars(re).get("_parser") or vars(re)["sre_parse"]  # its name before Python 3.11

_TEXTS: values.Rule = (
    "a string or a list of strings",
    lambda value: isinstance(value, str) or each(TEXT)[1](value),
)
_RULES: dict[str, values.Rule] = {
    "n": whole(1, limits.ANSWERS.most),
    "max_new_tokens": whole(0, 2**63 - 1),
    "min_new_tokens": whole(0),
    "top_k": whole(-1),
    "stream_interval": whole(1),
    "sampling_seed": whole(-(2**63), 2**63 - 1),
    "stop_token_ids": each(whole(-(2**63), 2**63 - 1)),
    "temperature": between(0, _LARGEST),
    "top_p": between(1 / _LARGEST, 1),
    "repetition_penalty": between(0.001, 2),
    "logit_bias": (
        f"a map from token ids to numbers within ±{_LARGEST}",
        lambda value: isinstance(value, dict) and all(map(_is_bias, value, value.values())),
    ),
    "custom_params": (
        "an object of plain values, or of flat lists or objects of them",
        lambda value: isinstance(value, dict) and all(map(_is_flat, value.values())),
    ),
    "beam_width": ("1: beam search is not supported; sample with n", lambda value: value == 1),
    **dict.fromkeys(("min_p", "frequency_penalty", "presence_penalty"), NUMBER),
    **dict.fromkeys(("stop", "stop_regex"), _TEXTS),
    **dict.fromkeys(("json_schema", "regex", "ebnf", "structural_tag"), TEXT),
    **dict.fromkeys(("skip_special_tokens", "spaces_between_special_tokens"), TRUTH),
    **dict.fromkeys(("ignore_eos", "no_stop_trim"), TRUTH),
    **dict.fromkeys(("is_normalized", "stop_strs", "stop_regex_strs"), ABSENT),
    **dict.fromkeys(("stop_str_max_len", "stop_regex_max_len"), ABSENT),
}


def settle_sampling(manager: TokenizerManager, given: Any) -> dict[str, Any]:
    """A copy without what is empty or can never occur. Raises `ValueError`."""
    if not isinstance(given, Mapping):
        raise ValueError("sampling_params must be an object, or in a batch a list of them.")
    sampling = {name: value for name, value in given.items() if not _is_unset(name, value)}
    if unknown := sampling.keys() - set(manager.sampling_params_class.__struct_fields__):
        raise ValueError(f"sampling_params has no {min(unknown)}; check its spelling.")
    for name in ("stop", "stop_regex", "stop_token_ids"):
        if isinstance(sampling.get(name), list):  # an empty stop would match at once
            sampling[name] = [item for item in sampling[name] if not values.is_empty(item)]
    values.check(sampling, _RULES)
    limits.check_sampling(sampling)
    if "stop_token_ids" in sampling:  # clients send the defaults of other models
        known = range(manager.model_config.vocab_size)
        sampling["stop_token_ids"] = [id_ for id_ in sampling["stop_token_ids"] if id_ in known]
        limits.STOP_IDS.check(len(sampling["stop_token_ids"]))
    patterns = sampling.get("stop_regex", ())
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        _check_stop_regex(pattern)
    _check_a_token_is_left(manager, (manager.preferred_sampling_params or {}) | sampling)
    return sampling


def banned_ids(logit_bias: Mapping[str, float] | None) -> set[int]:
    return {int(token) for token, bias in (logit_bias or {}).items() if bias == -math.inf}


def _is_unset(name: str, value: Any) -> bool:
    """A max_new_tokens of None asks for as many as fit."""
    return values.is_empty(value) and not (name == "max_new_tokens" and value is None)


def _is_bias(token: Any, bias: Any) -> bool:
    is_number = isinstance(bias, (int, float)) and (bias == -math.inf or abs(bias) <= _LARGEST)
    return is_number and str(token).isdecimal()


def _is_flat(value: Any) -> bool:
    """What sglang can send to its scheduler."""
    items = list(value.values()) if isinstance(value, dict) else value
    return not isinstance(items, list) or not any(isinstance(i, (list, dict)) for i in items)


def _check_a_token_is_left(manager: TokenizerManager, sampling: Mapping[str, Any]) -> None:
    """What a grammar leaves is known only step by step: see `grammar_exhausted.py`."""
    banned = banned_ids(sampling.get("logit_bias"))
    if sampling.get("min_new_tokens"):
        tokenizer = manager.tokenizer
        eos_ids: set[Any] = {getattr(tokenizer, "eos_token_id", None)}
        banned.update(
            sampling.get("stop_token_ids") or (),
            manager.model_config.hf_eos_token_id or (),
            getattr(tokenizer, "additional_stop_token_ids", None) or (),
            eos_ids - {None},
        )
    if banned.issuperset(range(manager.model_config.vocab_size)):
        raise ValueError(
            "logit_bias and min_new_tokens with stop_token_ids leave no token to sample; allow one."
        )


def _check_stop_regex(pattern: str) -> None:
    """The scheduler searches with it after each token, while all other requests wait."""
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"stop_regex is no Python pattern ({error}); correct it.") from None
    for body in _repeated(_PARSER.parse(pattern)):
        shortest, longest = body.getwidth()
        if shortest != longest or any(kind is _PARSER.BRANCH for kind, _ in _parts(body)):
            raise ValueError(
                "stop_regex repeats a group that can match in several ways, which can take "
                "exponential time; repeat single characters or fixed text."
            )


def _repeated(pattern: Any) -> Iterator[Any]:
    for kind, arguments in _parts(pattern):
        if kind in (_PARSER.MAX_REPEAT, _PARSER.MIN_REPEAT) and arguments[1] > 4:
            yield arguments[2]


def _parts(node: Any) -> Iterator[Any]:
    """Each (kind, arguments) of a parsed pattern, at any depth."""
    if isinstance(node, _PARSER.SubPattern):
        yield from node
    if isinstance(node, (_PARSER.SubPattern, list, tuple)):
        for child in node:
            yield from _parts(child)

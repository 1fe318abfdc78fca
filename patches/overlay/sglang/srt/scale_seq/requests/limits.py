"""What one request may ask for in all. docs/requests.md states these, and a test checks that.

One process reads every request and writes every streamed reply, so a request's size is a pause in
all the others. `sglang.Engine` has no other clients, and is held only to the limits of one prompt.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple

from sglang.srt.scale_seq.values import listed

if TYPE_CHECKING:
    from sglang.srt.managers.tokenizer_manager import TokenizerManager


class Limit(NamedTuple):
    most: int
    what: str
    way_out: str = "split it into several requests"

    def check(self, asked: int, most: int | None = None) -> None:
        if asked > (most := most or self.most):
            raise ValueError(
                f"The request has {asked:,} {self.what}, and the limit is {most:,}; {self.way_out}."
            )


BODY_BYTES = Limit(2**26, "bytes")
BODY_VALUES = Limit(2**22, "commas and brackets in its JSON")
MESSAGES = Limit(2**13, "messages and parts of them", "join some")
ANSWERS = Limit(2**14, "answers (prompts times n)")
PROMPT_CHARACTERS = Limit(2**22, "characters in one prompt", "shorten it")
BATCH_CHARACTERS = Limit(2**25, "characters in its prompts")
LOGPROBS = Limit(2**22, "log-probabilities to return", "ask for fewer, or split it")
BIASES = Limit(2**16, "logit_bias entries, over all its answers", "send fewer, or split it")
STOP_IDS = Limit(2**10, "stop_token_ids", "send fewer")
STOP_STRINGS = Limit(128, "stop strings", "send fewer")
STOP_CHARACTERS = Limit(2**12, "characters in its stop strings", "shorten them")
STOP_PATTERNS = Limit(32, "stop_regex patterns", "send fewer")
STOP_PATTERN_BYTES = Limit(256, "bytes in one stop_regex", "shorten it")
GRAMMAR_CHARACTERS = Limit(2**20, "characters in a schema or grammar", "shorten it")
NESTING = Limit(64, "levels of nesting in a schema or grammar", "flatten it, as with $ref")

# No real text has as many characters a token, so a longer one need not be tokenised to be refused.
_CHARACTERS_A_TOKEN = 16
_LEAST_PROMPT_CHARACTERS = 2**18
_NO_BRACKETS = re.compile(r'\\.|"(?:\\.|[^"\\])*"|\[(?:\\.|[^\]\\])*\]', re.DOTALL)


def lift_upstream_limits() -> None:
    """Some releases have a lower one."""
    from sglang.srt.sampling import sampling_params

    vars(sampling_params)["MAX_STOP_COUNT"] = STOP_STRINGS.most


def check_prompt(manager: TokenizerManager, num_characters: int, must_fit: bool = True) -> None:
    most = PROMPT_CHARACTERS.most
    if must_fit and not manager.server_args.allow_auto_truncate:
        fitting = _CHARACTERS_A_TOKEN * (manager.max_req_input_len - 1)
        most = min(most, max(fitting, _LEAST_PROMPT_CHARACTERS))
    PROMPT_CHARACTERS.check(num_characters, most)


def check_sampling(sampling: dict[str, Any]) -> None:
    """Of one prompt. The values are of the right types."""
    stops, patterns = (listed(sampling.get(name, [])) for name in ("stop", "stop_regex"))
    STOP_STRINGS.check(len(stops))
    STOP_CHARACTERS.check(sum(map(len, stops)))
    STOP_PATTERNS.check(len(patterns))
    for pattern in patterns:
        STOP_PATTERN_BYTES.check(len(pattern.encode(errors="replace")))
    for name in ("json_schema", "structural_tag", "regex", "ebnf"):
        GRAMMAR_CHARACTERS.check(len(text := sampling.get(name, "")))
        if text:
            NESTING.check(_group_depth(text) if name in ("regex", "ebnf") else _json_depth(text))


def count_logprobs(request: Any, prompt_tokens: int, room_tokens: int) -> int:
    """Of one answer, at most. Each output token's own grows with the output, and is not counted."""
    if not request.return_logprob:
        return 0
    start, asked = request.logprob_start_len, request.sampling_params.get("max_new_tokens", 128)
    scored = max(prompt_tokens - start, 0) if start is not None and start >= 0 else 0
    others = count_alternatives(request)
    return int(scored * (1 + others) + min(asked or 0, room_tokens) * others)


def count_alternatives(request: Any) -> int:
    return int(request.top_logprobs_num or 0) + len(request.token_ids_logprob or ())


def levels(value: Any) -> Iterable[list[Any]]:
    """The values at each depth of parsed JSON, without recursion."""
    level = [value]
    while level:
        yield level
        nested = (each for each in level if isinstance(each, dict | list))
        level = [x for each in nested for x in (each.values() if isinstance(each, dict) else each)]


def depth(value: Any) -> int:
    return sum(1 for _ in levels(value)) - 1


def _json_depth(text: str) -> int:
    try:
        return depth(json.loads(text))
    except RecursionError:
        return text.count("{") + text.count("[")
    except ValueError:  # the grammar backend names the fault
        return 0


def _group_depth(text: str) -> int:
    brackets = re.findall(r"[()]", _NO_BRACKETS.sub("", text))
    return max(accumulate(1 if bracket == "(" else -1 for bracket in brackets), default=0)

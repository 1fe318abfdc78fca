"""What each feature adds to a request, and to the server that takes it."""

import json
from dataclasses import dataclass, field
from typing import Any

Fields = dict[str, Any]

NUM_ADAPTERS = 7  # with the base model, the default's eight slots

# No answer that is timed gets to the end of these.
_ITEM = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 24}, "count": {"type": "integer"}},
    "required": ["name", "count"],
}
_SCHEMA = {
    "type": "object",
    "properties": {"items": {"type": "array", "items": _ITEM, "minItems": 100}},
    "required": ["items"],
}
_FORMAT = {
    "response_format": {"type": "json_schema", "json_schema": {"name": "list", "schema": _SCHEMA}}
}
_TOOLS = [
    {"type": "function", "function": {"name": f"tool_{index}", "parameters": _SCHEMA}}
    for index in range(4)
]
_STOPS = {"stop": [f"<never {index}>" for index in range(16)]}
_PENALTIES = {"frequency_penalty": 0.5, "presence_penalty": 0.5, "repetition_penalty": 1.1}
_STATES = {"return_hidden_states": True}


@dataclass(frozen=True)
class Feature:
    """Its fields in each kind of request, or None where that kind lacks it."""

    native: Fields | None = field(default_factory=dict)
    completions: Fields | None = field(default_factory=dict)
    chat: Fields | None = field(default_factory=dict)
    server: str = "usual"
    is_prefill: bool = False  # whether the prompt is all that it computes


def _sampled(fields: Fields) -> Feature:
    return Feature({"sampling_params": fields}, fields, fields)


FEATURES = {
    "plain": Feature(),
    "grammar": Feature({"sampling_params": {"json_schema": json.dumps(_SCHEMA)}}, _FORMAT, _FORMAT),
    "tools": Feature(None, None, {"tools": _TOOLS}),
    "tool-call": Feature(None, None, {"tools": _TOOLS, "tool_choice": "required"}),
    "stops": _sampled(_STOPS),
    "penalties": _sampled(_PENALTIES),
    "samples": _sampled({"n": 4}),
    "logprobs": Feature(
        {"return_logprob": True, "top_logprobs_num": 5},
        {"logprobs": 5},
        {"logprobs": True, "top_logprobs": 5},
    ),
    "hidden-states": Feature(_STATES, _STATES, _STATES, server="states"),
    "adapters": Feature(server="adapters"),
    "prefill": Feature(is_prefill=True),
    "scoring": Feature(
        {"return_logprob": True, "logprob_start_len": 0},
        {"echo": True, "logprobs": 1},
        None,
        is_prefill=True,
    ),
    "embeddings": Feature(chat=None, server="embeddings", is_prefill=True),
    "stored-pages": Feature(server="pages", is_prefill=True),
}

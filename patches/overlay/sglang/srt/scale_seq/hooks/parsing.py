"""The hooks of the reasoning and tool-call parsers."""

from .row import REQ, Table, method

_REASONING = "sglang.srt.parser.reasoning_parser:ReasoningParser"
_CALLS = "sglang.srt.function_call"
_TOOLS = f"{_CALLS}.function_call_parser:FunctionCallParser"

HOOKS = Table()
HOOKS.add(
    "around",
    f"{_REASONING}.parse_stream_chunk",
    "self, chunk_text",
    "parsing.reasoning:parse_chunk",
    "A tag that is cut in two would pass for reasoning.",
)
HOOKS.add(
    "around",
    f"{_REASONING}.parse_non_stream",
    "self, full_text",
    "parsing.reasoning:parse_whole",
    "A late opening tag would turn text that a stream has sent into reasoning.",
)
HOOKS.add(
    "around",
    f"{_TOOLS}.parse_stream_chunk",
    {"<1.0.1": "self, chunk_text"},
    "parsing.tool_calls:parse_chunk",
    "Text that shares a chunk with a call would be lost.",
)
HOOKS.add(
    "around",
    f"{_TOOLS}.parse_stream_segments",
    {">=1.0.1": "self, chunk_text, *, finished, finish_reason, stop_token_ids"},
    "parsing.tool_calls:parse_segments",
    "A broken or unfinished call would be sent in part.",
)
HOOKS.add(
    "around",
    f"{_TOOLS}.parse_non_stream",
    {"<0.5.23": "self, full_text", ">=0.5.23": "self, full_text, *, preserve_incomplete"},
    "parsing.tool_calls:parse_whole",
    "A call would strip white space that a stream has sent.",
)
HOOKS.add(
    "around",
    f"{_CALLS}.json_array_parser:JsonArrayParser.parse_streaming_increment",
    "self, new_text, tools",
    "parsing.tool_calls:parse_array_chunk",
    "A chunk that ends one call and begins the next would lose arguments.",
)
HOOKS.add(
    "around",
    method(REQ, "check_match_stop_str_prefix"),
    "self",
    "parsing.stops:holds_back",
    "A stream would send the start of what a stop then trims, or a part before any token.",
)
HOOKS.add(
    "after",
    "sglang.srt.sampling.sampling_params:SamplingParams.normalize",
    "self, tokenizer",
    "parsing.stops:widen_search",
    "sglang looks only as far back as the stop string's shortest spelling.",
)

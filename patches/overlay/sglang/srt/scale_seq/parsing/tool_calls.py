"""A tool call is sent once it is whole, since a broken or unfinished one is no call."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from sglang.srt.function_call.core_types import StreamingParseResult, ToolCallItem
from sglang.srt.scale_seq.parsing.chunks import Sent, is_last, without_open_marker
from sglang.srt.scale_seq.state import state_of

Parts = tuple[str, list[ToolCallItem]]
# What the detectors call the texts that open and close a call.
_OPENING = ("bot_token", "tool_call_start_token", "tool_call_prefix")
_CLOSING = ("eot_token", "tool_call_end_token")
_STREAM_ONLY = ("JsonArrayParser", "ResponseTemplateToolDetector")


@dataclass
class _Stream:
    text: str = ""
    answer: Sent = field(default_factory=Sent)
    num_parsed: int = 0  # characters
    num_calls: int = 0


def parse_whole(proceed: Callable[[], Parts], parser: Any, text: str) -> Parts:
    """The text keeps its first white space, which a stream has sent before it meets a call."""
    answer, calls = proceed()
    if not _is_ours(parser):
        return answer, calls
    lead = text[: len(text) - len(text.lstrip())]
    is_stripped = answer and text.startswith(answer[0], len(lead))
    return (lead + answer if is_stripped else answer), calls


def parse_chunk(proceed: Callable[[], Parts], parser: Any, chunk: str) -> Parts:
    return _advance(parser, chunk) if _is_ours(parser) else proceed()


def parse_segments(proceed: Callable[[], list[Parts]], parser: Any, chunk: str) -> list[Parts]:
    return [_advance(parser, chunk)] if _is_ours(parser) else proceed()


def _advance(parser: Any, chunk: str) -> Parts:
    stream = state_of(parser, _Stream)
    stream.text += chunk
    text = stream.text
    if not is_last.get():
        ends = (text.rfind(m) + len(m) for m in _markers(parser, _CLOSING) if m in text)
        text = text[: max(ends, default=0)]
        if len(text) <= stream.num_parsed or not parser.has_tool_call(text):
            return stream.answer.extend_to(_before_any_call(parser, stream.text)), []
    elif not parser.has_tool_call(text):
        return stream.answer.extend_to(text), []
    stream.num_parsed = len(text)
    try:
        answer, calls = parser.parse_non_stream(text)
    except Exception:  # the routes then take a whole reply for text
        answer, calls = text if is_last.get() else "", []
    new = [
        ToolCallItem(tool_index=index, name=call.name, parameters=call.parameters)
        for index, call in enumerate(calls[stream.num_calls :], stream.num_calls)
    ]
    stream.num_calls += len(new)
    return stream.answer.extend_to(answer if is_last.get() or calls else answer.rstrip()), new


def parse_array_chunk(proceed: Callable[[], Any], parser: Any, chunk: str) -> Any:
    """For a required call, where the model's format has no grammar and it writes a JSON list."""
    if is_last.get() is None:
        return proceed()
    stream = state_of(parser, _Stream)
    stream.text += chunk
    if not is_last.get():
        return StreamingParseResult()
    text, stream.text = stream.text, ""
    try:
        found = [(call["name"], call["parameters"]) for call in json.loads(text)]
    except (ValueError, LookupError, TypeError):
        return StreamingParseResult(normal_text=text)
    return StreamingParseResult(
        calls=[
            ToolCallItem(tool_index=i, name=name, parameters=json.dumps(values, ensure_ascii=False))
            for i, (name, values) in enumerate(found)
        ]
    )


def _before_any_call(parser: Any, text: str) -> str:
    """Less its last white space, which goes if a call follows."""
    markers = _markers(parser, _OPENING)
    for marker in markers:
        text = text.partition(marker)[0]
    text = without_open_marker(text, markers).rstrip()
    return "" if parser.has_tool_call(text) else text


def _markers(parser: Any, names: tuple[str, ...]) -> list[str]:
    found = (getattr(parser.detector, name, None) for name in names)
    return [marker for marker in found if marker and isinstance(marker, str)]


def _is_ours(parser: Any) -> bool:
    """The other detectors have no opening marker, or no parser for whole replies."""
    is_known = _markers(parser, _OPENING) and type(parser.detector).__name__ not in _STREAM_ONLY
    return is_last.get() is not None and bool(parser.tools and is_known)

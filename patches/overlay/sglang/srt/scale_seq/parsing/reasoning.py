"""Reasoning between Qwen3's think tags. The parsers for other formats stay sglang's."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from sglang.srt.scale_seq.parsing.chunks import Sent, is_last, without_open_marker
from sglang.srt.scale_seq.state import state_of

Parts = tuple[str | None, str | None]  # the reasoning, and the text
_DETECTORS = ("Qwen3Detector", "DeepSeekR1Detector")
_TAG_START = "<"


@dataclass
class _Stream:
    text: str = ""
    reasoning: Sent = field(default_factory=Sent)
    answer: Sent = field(default_factory=Sent)
    open_part: Sent | None = None  # where the last chunk went, if nothing is held back


def parse_whole(proceed: Callable[..., Parts], parser: Any, text: str) -> Parts:
    """Text before an opening tag is text: a stream has sent it before the tag comes."""
    if not _is_ours(parser) or parser.detector._in_reasoning:
        return proceed()
    before, tag, rest = text.partition(parser.detector.think_start_token)
    if not (before and tag):
        return proceed()
    reasoning, after = proceed(full_text=tag + rest)
    return reasoning, before + (after or "")


def parse_chunk(proceed: Callable[[], Parts], parser: Any, chunk: str) -> Parts:
    if not _is_ours(parser):
        return proceed()
    stream, detector = state_of(parser, _Stream), parser.detector
    stream.text += chunk
    has_no_tag = _TAG_START not in chunk
    if has_no_tag and stream.open_part:  # parsing it all again would cost a long reply dearly
        stream.open_part.text += chunk
        return (chunk, "") if stream.open_part is stream.reasoning else ("", chunk)
    text = stream.text if is_last.get() else _settled(detector, stream.text)
    reasoning, answer = parser.parse_non_stream(text)
    if not (detector.stream_reasoning or is_last.get() or detector.think_end_token in text):
        reasoning = None
    new = stream.reasoning.extend_to(reasoning), stream.answer.extend_to(answer)
    parts = {(chunk, ""): stream.reasoning, ("", chunk): stream.answer}
    stream.open_part = parts.get(new) if chunk and has_no_tag else None
    return new


def _settled(detector: Any, text: str) -> str:
    """The start of `text` whose meaning no later token can change."""
    start, end = detector.think_start_token, detector.think_end_token
    opened = 0 if detector._in_reasoning else text.find(start)
    if opened < 0:
        return without_open_marker(text, [start])
    if text.find(end, opened) >= 0:
        return text
    # A tool call ends the reasoning only if the closing tag never comes.
    calls = [detector.tool_start_token] if detector.tool_start_token else []
    for marker in calls:
        text = text[:opened] + text[opened:].partition(marker)[0]
    return without_open_marker(text, [start, end, *calls])


def _is_ours(parser: Any) -> bool:
    detector = parser.detector
    is_known = type(detector).__name__ in _DETECTORS and not detector._force_nonempty_content
    return is_known and is_last.get() is not None

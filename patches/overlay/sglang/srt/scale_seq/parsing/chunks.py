"""Tells the parsers about the chunk that a route is working on, which the route does not."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

# None in a task that has had no answer of a Hidden Decoding model.
is_last: ContextVar[bool | None] = ContextVar("is_last", default=None)


async def announced(answers: AsyncGenerator[Any, None]) -> AsyncGenerator[Any, None]:
    async with aclosing(answers):
        async for answer in answers:
            is_last.set(isinstance(answer, list) or bool(answer["meta_info"].get("finish_reason")))
            yield answer


@dataclass
class Sent:
    """One part of a reply, such as its reasoning."""

    text: str = ""

    def extend_to(self, whole: str | None) -> str:
        """What is new in `whole`."""
        if not (whole and whole.startswith(self.text)):
            return ""
        new, self.text = whole[len(self.text) :], whole
        return new


def without_open_marker(text: str, markers: Iterable[str]) -> str:
    """Less an ending that may yet become one of the markers."""
    sizes = (size for m in markers for size in range(len(m)) if text.endswith(m[:size]))
    return text[: len(text) - max(sizes, default=0)]

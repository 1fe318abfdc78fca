"""Where prompts come from: the model, or a user's rows.

A chat model that is given its template up to the user's turn writes a prompt (Magpie, arXiv
2406.08464). A model without a template starts a text.
"""

from __future__ import annotations

import itertools
import random
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import TemplateError
from transformers import AutoTokenizer

from scale_seq.drafts.data import Message, Row
from scale_seq.errors import ToolError

Ids = list[int]
# Continues these ids, by at most so many tokens.
Write = Callable[[Ids, int], Awaitable[Ids]]

_MOST_WRITTEN = 160  # tokens of a prompt
_TEXT_START = 32  # tokens
_MOST_OF_A_TEXT = 256  # tokens
_SHARE_HELD_OUT = 0.1  # of a user's rows, at most
_MOST_HELD_OUT = 256
_MARK = "\N{SYMBOL FOR RECORD SEPARATOR}"
# Left alone, a model returns to a few kinds of prompt. Half of them start with one of these.
_OPENINGS = """
What|Why|How|How do I|How many|Who|Which|When|Is it|Can you|Could you|Please|I|I'm|My|We|Hi|Explain|
Describe|Compare|List|Give me|Tell me|Suggest|Summarize|Rewrite|Translate|Write a|Write an|Draft a|
Create a|Imagine|Write a function|Write a program|Implement|Fix this code:|Solve|Find the|Calculate|
Prove|If|A|Given|Let
""".replace("\n", "").split("|")


class Prompt(NamedTuple):
    ids: Ids
    may_recur: bool  # so a greedy answer would too


class Prompts:
    def __init__(self, model: Path, rows: list[Row]) -> None:
        self.tokenizer: Any = AutoTokenizer.from_pretrained(model, trust_remote_code=False)
        self._has_template, self._random = bool(self.tokenizer.chat_template), random.Random()
        if not self._has_template and (chat := next((r for r in rows if r.text is None), None)):
            raise ToolError(
                f"{chat.place}, is a chat, and the model has no chat template. Give it as `text`."
            )
        rows = random.Random(0).sample(rows, len(rows))  # every run holds the same ones out
        num_held = min(int(len(rows) * _SHARE_HELD_OUT), _MOST_HELD_OUT)
        self._rows = {True: self._endless(rows[:num_held]), False: self._endless(rows[num_held:])}
        self.stop_ids: Ids = list(self.tokenizer.all_special_ids)
        self._frames: list[tuple[str, Ids]] = []  # what comes before a user's words, and after
        for thinks in (False, True) if self._has_template else ():
            chat_text = self._render([{"role": "user", "content": _MARK}], None, thinks)
            before, _, after = chat_text.partition(_MARK)
            self._frames.append((before, closing := self._encode(after)))
            self.stop_ids += set(closing[:1]) & set(self.tokenizer.added_tokens_decoder)

    async def next(self, is_held_out: bool, write: Write) -> Prompt:
        if row := next(self._rows[is_held_out], None):
            return Prompt(self._of_row(row), True)
        if not self._has_template:
            start = self._encode(self.tokenizer.bos_token or self.tokenizer.eos_token or "\n")
            return Prompt(start + await write(start, _TEXT_START), False)
        before, closing = self._random.choice(self._frames)
        start = self._encode(before + self._random.choice(["", self._random.choice(_OPENINGS)]))
        return Prompt(start + await write(start, _MOST_WRITTEN) + closing, False)

    def _endless(self, rows: list[Row]) -> Iterator[Row]:
        return itertools.cycle(self._random.sample(rows, len(rows)))

    def _of_row(self, row: Row) -> Ids:
        if row.messages is None:
            ids = self._encode(str(row.text))
            return ids[: min(len(ids) // 2 + 1, _MOST_OF_A_TEXT)]
        if not self._has_template:
            return self._encode(str(row.text))
        try:
            return self._encode(self._render(row.messages, row.tools, self._random.random() < 0.5))
        except (TemplateError, TypeError, ValueError) as error:
            raise ToolError(
                f"{row.place}, does not fit the model's chat template ({error}). Correct the line, "
                "or remove it."
            ) from None

    def _render(self, messages: list[Message], tools: Any, thinks: bool) -> str:
        options = {"tokenize": False, "add_generation_prompt": True, "enable_thinking": thinks}
        return str(self.tokenizer.apply_chat_template(messages, tools=tools, **options))

    def _encode(self, text: str) -> Ids:
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

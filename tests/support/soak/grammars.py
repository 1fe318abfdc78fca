"""Grammars so simple that the tokens which they allow are known without a grammar library."""

import json
from typing import NamedTuple

from support.scenarios import END

PRINTABLE = range(ord("~") - ord("!") + 1)  # the tiny tokenizer's first ids


def spell(ids):
    return "".join(chr(ord("!") + token) for token in ids)


class Grammar(NamedTuple):
    """One character from each range, such as `a-z`, and then the end."""

    field: str  # of the sampling parameters
    ranges: tuple

    @property
    def source(self):
        classes = [f"[{each}]" for each in self.ranges]
        if self.field == "ebnf":
            return f"root ::= {' '.join(classes)}"
        if self.field == "json_schema":
            return json.dumps({"type": "string", "pattern": f"^{''.join(classes)}$"})
        return "".join(classes)

    @property
    def choices(self):
        """The ids that each step may choose."""
        quote = ['"-"'] if self.field == "json_schema" else []
        steps = [
            list(range(ord(low) - ord("!"), ord(high) - ord("!") + 1))
            for low, _, high in (*quote, *self.ranges, *quote)
        ]
        return [*steps, [END]]


GRAMMARS = [
    Grammar(field, ranges)
    for field in ("regex", "ebnf", "json_schema")
    for ranges in (("0-9",), ("a-z", "0-4", "A-Z"), ("A-M", "a-z", "a-c", "0-9", "n-z", "A-Z"))
]

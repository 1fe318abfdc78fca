"""The kinds of value that a config's fields take."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from .errors import BadCheckpoint

Fields = Mapping[str, Any]

_FLOAT32_MAX = 3.4e38
_MAX_SHOWN_CHARACTERS = 80


class Kind(NamedTuple):
    wanted: str
    fits: Callable[[Any], bool]

    def or_null(self) -> Kind:
        return Kind(self.wanted, lambda value: value is None or self.fits(value))

    def check(self, name: str, value: Any) -> Any:
        if not self.fits(value):
            raise BadCheckpoint(f"{name} is {shown(value)} in config.json; set it to {self.wanted}")
        return value


def whole(low: int, high: int) -> Kind:
    wanted = f"a whole number from {low} to {high}"
    return Kind(wanted, lambda value: type(value) is int and low <= value <= high)


def one_of(*choices: str) -> Kind:
    return Kind(" or ".join(map(json.dumps, choices)), lambda value: value in choices)


def list_of(kind: Kind, wanted: str) -> Kind:
    return Kind(wanted, lambda value: type(value) is list and all(map(kind.fits, value)))


def shown(value: Any) -> str:
    """As the file spells it."""
    text = json.dumps(value)
    return text if len(text) <= _MAX_SHOWN_CHARACTERS else f"{text[:_MAX_SHOWN_CHARACTERS]}..."


FLAG = Kind("true or false, without quotes", lambda value: type(value) is bool)
TEXT = Kind("a string", lambda value: type(value) is str)
OBJECT = Kind("an object in braces", lambda value: type(value) is dict)
INTEGER = Kind("a whole number", lambda value: type(value) is int)
SIZE = whole(1, 2**31 - 1)
NUMBER = Kind(
    "a number, 0 or more", lambda value: type(value) in (int, float) and 0 <= value < _FLOAT32_MAX
)
POSITIVE = Kind("a positive number", lambda value: NUMBER.fits(value) and value > 0)
TOKEN_IDS = Kind(
    "a token id, or a list of them",
    lambda value: all(map(INTEGER.fits, value if type(value) is list else [value])),
)

"""What a field's value must be, in words for the refusal and as a test."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any

Rule = tuple[str, Callable[[Any], bool]]

TEXT: Rule = ("a string", lambda value: isinstance(value, str))
TRUTH: Rule = ("true or false", lambda value: isinstance(value, bool))
NUMBER: Rule = ("a number", lambda value: isinstance(value, Real))
ABSENT: Rule = ("left out", lambda value: not value)


def whole(lowest: int, highest: int = 2**31 - 1) -> Rule:
    return (
        f"a whole number from {lowest} to {highest}",
        lambda value: isinstance(value, Integral) and lowest <= int(value) <= highest,
    )


def between(lowest: float, highest: float) -> Rule:
    return (
        f"a number from {lowest} to {highest}",
        lambda value: isinstance(value, Real) and lowest <= float(value) <= highest,
    )


def each(rule: Rule) -> Rule:
    wanted, holds = rule
    return (
        f"a list, each item {wanted}",
        lambda value: isinstance(value, (list, tuple, set)) and all(map(holds, value)),
    )


def check(values: Mapping[str, Any], rules: dict[str, Rule], prefix: str = "") -> None:
    """Raise `ValueError` for the first value that breaks its rule. None breaks none."""
    for name, (wanted, holds) in rules.items():
        if values.get(name) is not None and not holds(values[name]):
            raise ValueError(f"{prefix}{name} must be {wanted}.")


def is_empty(value: Any) -> bool:
    """As a client sends a field that it has no use for."""
    return value is None or (isinstance(value, (str, list, dict)) and not value)


def listed(value: Any) -> list[Any]:
    """A field that has one value, or in a batch a list of them."""
    return value if isinstance(value, list) else [value]

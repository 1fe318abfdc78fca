"""What a command wraps its work in."""

from __future__ import annotations

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from scale_seq.errors import ToolError


@contextmanager
def needs_extra(extra: str, subject: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise ToolError(
            f"{subject} needs {error.name}. Install this package with its `{extra}` extra: "
            f'`pip install ".[{extra}]"` in a clone, or with its wheel\'s path for the dot.'
        ) from None


@contextmanager
def unwind_when_terminated() -> Iterator[None]:
    """As after Ctrl-C, so that an unfinished folder is removed."""
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)

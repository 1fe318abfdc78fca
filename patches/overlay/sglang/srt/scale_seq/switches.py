"""The environment variables that a Hidden Decoding server reads."""

import os

from sglang.srt.scale_seq.errors import Refused

ALLOW_FLAGS = "SGLANG_SCALE_SEQ_ALLOW_FLAGS"
EXTRA_TABLES = "SGLANG_SCALE_SEQ_EXTRA_TABLES"
STATES = "SGLANG_SCALE_SEQ_STATES"


def _choice(name: str, default: str, *others: str) -> str:
    value = os.environ.get(name) or default
    if value not in (default, *others):
        raise Refused(f"{name} is {value!r}; set it to one of {', '.join((default, *others))}.")
    return value


def is_true(name: str) -> bool:
    """As sglang reads a variable of its own."""
    return os.environ.get(name, "").lower() in ("1", "true", "yes", "y")


def tables_on_host() -> bool:
    """Whether the embedding tables go to pinned host memory, which leaves more to the KV pool."""
    return _choice("SGLANG_SCALE_SEQ_TABLES", "host", "device") == "host"


def extra_tables_are_frozen() -> bool:
    """Whether an update may change the first table and leave the others out."""
    return _choice(EXTRA_TABLES, "trained", "frozen") == "frozen"


def cascade_mode() -> str:
    """When a decode step reads a shared prefix once: `auto` (when it pays), `on` or `off`."""
    return _choice("SGLANG_SCALE_SEQ_CASCADE", "auto", "on", "off")


def always_speculates() -> bool:
    """Whether to draft even while too few tokens are accepted to pay for it."""
    return _choice("SGLANG_SCALE_SEQ_SPECULATE", "auto", "always") == "always"


def interleaves() -> bool:
    """Whether prompts are prefilled in short chunks, between streamed replies' decode steps."""
    return _choice("SGLANG_SCALE_SEQ_TURNS", "on", "off") == "on"


def states_folder() -> str:
    """Where requests may have their states saved. Empty if they may not."""
    return os.environ.get(STATES, "")


def body_limit_factor() -> int:
    """For clients that send long `input_embeds`."""
    value = os.environ.get(name := "SGLANG_SCALE_SEQ_BODY_LIMIT_FACTOR") or "1"
    if not (value.isdecimal() and int(value)):
        raise Refused(f"{name} is {value!r}; set it to a whole number from 1.")
    return int(value)


def allowed_fields() -> set[str]:
    """A fork's own flags, spelt as flags or as fields, with commas or spaces between them."""
    names = os.environ.get(ALLOW_FLAGS, "").replace(",", " ").split()
    return {name.lstrip("-").replace("-", "_") for name in names}

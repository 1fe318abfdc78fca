"""The error that the command prints without a traceback."""

from collections.abc import Iterable


class ToolError(Exception):
    """A failure that the user can fix. The message names the cause and the way out."""


def name_some(names: Iterable[str], limit: int = 5) -> str:
    """Join the first few names for a message, and count the rest."""
    ordered = sorted(names)
    rest = f" and {len(ordered) - limit} more" if len(ordered) > limit else ""
    return ", ".join(ordered[:limit]) + rest

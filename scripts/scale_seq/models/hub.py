"""Download a model's files from Hugging Face."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from huggingface_hub import snapshot_download

from scale_seq.errors import ToolError

RETRY = "Check the connection to Hugging Face and run this again: what has arrived is kept."


def fetch(name: str, patterns: Iterable[str], revision: str | None = None) -> Path:
    """The folder in the hub's cache. Offline, it holds whatever part of the model was there."""
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=list(patterns)))
    except Exception as error:  # The hub's errors and its HTTP library's share no narrower base.
        reason = str(error).strip().partition("\n")[0]
        raise ToolError(f"Could not download {name} ({reason}). {RETRY}") from error

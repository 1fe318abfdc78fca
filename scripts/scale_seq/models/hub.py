"""Download a model's files from Hugging Face."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from huggingface_hub import hf_hub_download, snapshot_download, try_to_load_from_cache

from scale_seq.errors import ToolError

RETRY = "Check the connection to Hugging Face and run this again: what has arrived is kept."
_CONFIG_FILE = "config.json"


def fetch(name: str, patterns: Iterable[str], revision: str | None = None) -> Path:
    """The folder in the hub's cache. Offline, it holds whatever part of the model was there."""
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=list(patterns)))
    except Exception as error:  # The hub's errors and its HTTP library's share no narrower base.
        raise ToolError(f"Could not download {name} ({_reason(error)}). {RETRY}") from error


def find_config(name: str) -> Path:
    """A model's config.json: the cache's, which goes with its weights, or else the Hub's."""
    try:
        cached = try_to_load_from_cache(name, _CONFIG_FILE)
        return Path(cached if isinstance(cached, str) else hf_hub_download(name, _CONFIG_FILE))
    except Exception as error:  # As above.
        raise ToolError(
            f"{name} is neither a folder nor a model that Hugging Face or its cache has "
            f"({_reason(error)}). Name the checkpoint's folder, its config.json, or OWNER/NAME."
        ) from None


def _reason(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]

"""Download a model's files from Hugging Face."""

from __future__ import annotations

import glob
from collections.abc import Iterable
from pathlib import Path

from huggingface_hub import hf_hub_download, snapshot_download, try_to_load_from_cache

from scale_seq.errors import ToolError
from scale_seq.models.rules import checkpoint, hub


def fetch(name: str, patterns: Iterable[str], revision: str | None = None) -> Path:
    """The folder in the hub's cache. Offline, it holds whatever part of the model was there.

    The library's `*` also matches a slash, so a pattern without one is kept to the top folder.
    """
    patterns = list(patterns)
    groups = {"*/*": [p for p in patterns if "/" not in p], "": [p for p in patterns if "/" in p]}
    try:
        folders = [
            snapshot_download(
                name, revision=revision, allow_patterns=wanted, ignore_patterns=ignored or None
            )
            for ignored, wanted in groups.items()
            if wanted
        ]
    except Exception as error:  # The hub's errors and its HTTP library's share no narrower base.
        raise ToolError(f"Could not download {name}: {hub.failure(error)}.") from error
    return Path(folders[0])


def fetch_weights(name: str, other_files: Iterable[str]) -> Path:
    """With the config, which is then of the same commit. A repository may hold other weights."""
    standard = [checkpoint.CONFIG_FILE, checkpoint.INDEX_FILE, checkpoint.SINGLE_FILE]
    folder = fetch(name, standard)
    shards = [] if (folder / checkpoint.SINGLE_FILE).exists() else ["*.safetensors"]
    if (index := folder / checkpoint.INDEX_FILE).exists():
        listed = checkpoint.read_json(index).get("weight_map")
        files = set(map(str, listed.values())) if isinstance(listed, dict) else ()
        shards = [glob.escape(file) for file in sorted(files)]
    return fetch(name, [*standard, *shards, *other_files])


def find_config(name: str) -> Path:
    """A model's config.json: the cache's, which goes with its weights, or else the Hub's."""
    try:
        cached = try_to_load_from_cache(name, checkpoint.CONFIG_FILE)
        found = cached if isinstance(cached, str) else hf_hub_download(name, checkpoint.CONFIG_FILE)
    except Exception as error:  # As above.
        raise ToolError(
            f"{name} is neither a folder nor a config.json, so it was taken for a Hub name: "
            f"{hub.failure(error)}."
        ) from None
    return Path(found)

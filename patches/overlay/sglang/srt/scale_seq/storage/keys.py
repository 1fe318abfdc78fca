"""The digests by which sglang finds a page: each covers its tokens and all before them."""

from __future__ import annotations

import hashlib
from array import array
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from sglang.srt.runtime_context import get_memory
from sglang.srt.scale_seq.compat.releases import within

if TYPE_CHECKING:
    from sglang.srt.managers.scheduler import Scheduler

_KEYS = ("extra_key",) if within("<0.5.18") else ("extra_key", "cache_salt")


def hash_pages(
    proceed: Callable[[], Any], tokens: Any, prior: str | None, page_size: int | None
) -> Any:
    """sglang's digests, which it would get from C++ that it builds during the first request.

    Before 0.5.20 it also leaves out the keys that tell apart adapters, embeddings and tenants.
    """
    if get_memory().hicache_storage_backend is None or page_size is None:
        return proceed()
    digest = bytes.fromhex(prior or "")
    if within("<0.5.20") and not digest:
        keys = ((name, getattr(tokens, name, None)) for name in _KEYS)
        if text := " ".join(f"{name} {key!a}" for name, key in keys if key is not None):
            digest = hashlib.sha256(text.encode()).digest()
    ids, digests = array("I", iter(tokens)), []
    for start in range(0, len(ids), page_size):
        digest = hashlib.sha256(digest + ids[start : start + page_size].tobytes()).digest()
        digests.append(digest.hex())
    return digests


def fetch_under_own_key(proceed: Callable[[], None], scheduler: Scheduler, request: Any) -> None:
    """sglang takes a fetch's key from the node that it starts at, and the root has none."""
    if not scheduler.enable_hicache_storage:
        return proceed()
    root_key = scheduler.tree_cache.root_node.key
    for name in _KEYS:
        setattr(root_key, name, getattr(request, name))
    proceed()
    for name in _KEYS:
        setattr(root_key, name, None)

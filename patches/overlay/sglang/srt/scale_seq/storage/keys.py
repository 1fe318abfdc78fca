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


def hash_pages(
    proceed: Callable[[], Any], tokens: Any, prior: str | None, page_size: int | None
) -> Any:
    """sglang's digests, which it would get from C++ that it builds during the first request.

    0.5.17 also leaves out `extra_key`, which tells apart adapters, embeddings and tenants.
    """
    if get_memory().hicache_storage_backend is None or page_size is None:
        return proceed()
    digest, key = bytes.fromhex(prior or ""), getattr(tokens, "extra_key", None)
    if within("<1.0.1") and not digest and key is not None:
        digest = hashlib.sha256(f"extra_key {key!a}".encode()).digest()
    ids, digests = array("I", iter(tokens)), []
    for start in range(0, len(ids), page_size):
        digest = hashlib.sha256(digest + ids[start : start + page_size].tobytes()).digest()
        digests.append(digest.hex())
    return digests


def fetch_under_own_key(proceed: Callable[[], None], scheduler: Scheduler, request: Any) -> None:
    """0.5.17 takes a fetch's key from the node that it starts at, and the root has none."""
    if not scheduler.enable_hicache_storage:
        return proceed()
    root_key = scheduler.tree_cache.root_node.key
    root_key.extra_key = request.extra_key
    proceed()
    root_key.extra_key = None

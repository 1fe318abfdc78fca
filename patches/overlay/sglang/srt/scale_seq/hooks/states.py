"""The hooks that save a request's states."""

from .row import POOL_PRICING, RESULTS, SCHEDULER, Table

HOOKS = Table()
HOOKS.add(
    "after",
    POOL_PRICING,
    "self, kvc",
    "states.files:price",
    "Each slot also holds its token's states.",
)
HOOKS.add(
    "after",
    f"{SCHEDULER}.init_memory_pools",
    "self",
    "states.files:allocate",
    "Here the pool has its size, and no graph has been captured.",
)
HOOKS.add(
    "before",
    f"{RESULTS}._maybe_collect_routed_experts",
    "self, req",
    "states.files:save_if_asked",
    "Here a request has finished, and still holds its slots.",
)

"""The hooks of the window pool, the host cache, stored pages and KV transfer."""

from .row import BUILDER, EXECUTOR, FLUSH, MANAGERS, SCHEDULER, WINDOW_POOLS, Table

_TRANSFER = "sglang.srt.disaggregation.common.conn"

HOOKS = Table()
HOOKS.add(
    "after",
    f"{_TRANSFER}:CommonKVBootstrapServer._setup_routes",
    "self",
    "disaggregation.pairing:publish_layout",
    "A prefill server tells its peers only its page size and KV dtype.",
)
HOOKS.add(
    "around",
    f"{_TRANSFER}:CommonKVManager.try_ensure_parallel_info",
    "self, bootstrap_addr",
    "disaggregation.pairing:compare_layouts",
    "Here a decode server first learns of a prefill server.",
)
HOOKS.add(
    "around",
    f"{_TRANSFER}:CommonKVReceiver.init",
    "self, prefill_dp_rank",
    "disaggregation.pairing:refuse_mismatch",
    "Slots that are laid out differently would be copied without a word.",
)
HOOKS.add(
    "around",
    {
        "<1.0.1": "sglang.srt.disaggregation.decode:DecodePreallocQueue._prealloc_required_tokens",
        ">=1.0.1": "sglang.srt.disaggregation.decode:DecodePreallocQueue._prealloc_required",
    },
    "self, req",
    "scheduler.full_pool:cap_reserve",
    "A long retracted request would wait for more spare slots than the pool has.",
)
HOOKS.add(
    "before",
    f"{SCHEDULER}.run_event_loop",
    {"<0.5.23": "self"},
    "storage.host_cache:attach",
    "Only the scheduler knows the stream of the forward passes.",
)
HOOKS.add(
    "before",
    f"{MANAGERS}.cache_controller:HiCacheController.start_writing",
    {"<0.5.23": "self"},
    "storage.host_cache:before_writing",
    "The host would get a page without its last token's KV.",
)
HOOKS.add(
    "before",
    f"{MANAGERS}.cache_controller:HiCacheController.start_loading",
    {"<0.5.19": "self"},
    "storage.host_cache:before_loading",
    "A finished request's last step would write into the loaded page.",
)
HOOKS.add(
    "before",
    f"{SCHEDULER}.on_idle",
    "self",
    "storage.host_cache:finish_loads",
    "An aborted request may leave a load that never starts, and an update then waits for ever.",
)
HOOKS.add(
    "after",
    f"{SCHEDULER}.on_idle",
    "self",
    "storage.threads:let_them_run",
    "A scheduler that polls for the pages starves the threads that read and write them.",
)
HOOKS.add(
    "around",
    f"{EXECUTOR}.pool_configurator:create_memory_pool_configurator",
    "kvc",
    "scheduler.windows.pools:size_pools",
    "sglang prices a slot as one row, and may leave the window pool too small for a request.",
)
HOOKS.add(
    "around",
    f"{BUILDER}._build_hybrid_swa_kv_pool",
    WINDOW_POOLS,
    "scheduler.windows.pools:build_wide",
    "A slot of either pool must hold all the rows of its token.",
)
HOOKS.add(
    "after",
    f"{MANAGERS}.schedule_batch:ScheduleBatch.maybe_evict_swa",
    {"<1.0.1": "self"},
    "scheduler.windows.eviction:free_overdue",
    "A long turn of a streaming session would fill the window pool, and wait for ever.",
)
HOOKS.add(
    "around",
    f"{MANAGERS}.schedule_policy:PrefillAdder._swa_chunk_cap",
    {"<0.5.21": "self, max_new_tokens, swa_host_hit_length"},
    "scheduler.windows.eviction:wait_for_whole_chunk",
    "A shortened chunk leaves room for a second, and the scheduler keeps track of only one.",
)
HOOKS.add(
    "around",
    "sglang.srt.mem_cache.storage.backend_factory:StorageBackendFactory.create_backend",
    "cls, backend_name, storage_config, mem_pool_host, **kwargs",
    "storage.files:create",
    "sglang's files are named by the model's path, and their content is taken on trust.",
)
HOOKS.add(
    "around",
    "sglang.srt.mem_cache.utils:get_hash_str",
    "token_ids, prior_hash, page_size",
    "storage.keys:hash_pages",
    "The first request would wait for a compiler, and some releases omit a request's key.",
)
HOOKS.add(
    "after",
    f"{SCHEDULER}.init_deterministic_inference_config",
    "self",
    "storage.guard:begin",
    "Only the scheduler has both the weights and the storage.",
)
HOOKS.add(
    "around",
    f"{SCHEDULER}.flush_cache",
    FLUSH,
    "storage.guard:begin_if_flushed",
    "From here on, no cached KV is of older weights.",
)
HOOKS.add(
    "around",
    f"{SCHEDULER}._prefetch_kvcache",
    {"<0.5.20": "self, req", ">=0.5.20": "self, req, storage_hit_end"},
    "storage.guard:admit",
    "A request would find the pages of other weights, or of another adapter.",
)
HOOKS.add(
    "around",
    f"{SCHEDULER}._prefetch_kvcache",
    {"<0.5.20": "self, req"},
    "storage.keys:fetch_under_own_key",
    "A request with a key would fetch the pages of those without one.",
)
HOOKS.add(
    "around",
    "sglang.srt.mem_cache.allocator.swa:SWATokenToKVPoolAllocator.free_swa",
    {">=0.5.18,<0.5.19": "self, free_index"},
    "scheduler.windows.eviction:free_at_once",
    "It would lose a window's old slots, and free those that have taken their place.",
)

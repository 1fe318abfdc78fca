"""sglang's two pools, in wide slots: one for the full layers, and one for those with a window."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from sglang.srt.environ import envs
from sglang.srt.model_executor.pool_configurator import MemoryPoolConfig, MemoryPoolConfigurator
from sglang.srt.runtime_context import get_schedule
from sglang.srt.scale_seq.compat import args as compat_args
from sglang.srt.scale_seq.facts import slot_bytes
from sglang.srt.scale_seq.rules.pool_split import PoolSplit

if TYPE_CHECKING:
    from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator

logger = logging.getLogger(__name__)


class Sizing(MemoryPoolConfigurator):
    """sglang asks what fits the memory, and then asks again if `--max-total-tokens` is less."""

    def __init__(self, split: PoolSplit) -> None:
        self.split = split

    def calculate_pool_sizes(self, available_bytes: int, page_size: int) -> MemoryPoolConfig:
        full_tokens, self.most_window_tokens = self.split.fitting(available_bytes)
        return _sizes(full_tokens, self.most_window_tokens)

    def calculate_pool_sizes_from_max_tokens(
        self, max_total_num_tokens: int, page_size: int
    ) -> MemoryPoolConfig:
        tokens = max_total_num_tokens // page_size * page_size
        return _sizes(tokens, min(self.split.beside(tokens), self.most_window_tokens))


def _sizes(full_tokens: int, window_tokens: int) -> MemoryPoolConfig:
    return MemoryPoolConfig(
        max_total_num_tokens=full_tokens,
        full_max_total_num_tokens=full_tokens,
        swa_max_total_num_tokens=window_tokens,
    )


def _slot_bytes(builder: KVCacheConfigurator) -> tuple[int, int]:
    """On this rank: in the full layers, and in those with a window."""
    config = builder.model_config
    in_a_layer = 2 * slot_bytes(config, builder.server_args.tp_size, builder.kv_cache_dtype)
    return (
        in_a_layer * len(config.full_attention_layer_ids),
        in_a_layer * len(config.swa_attention_layer_ids),
    )


def size_pools(proceed: Callable[[], Any], builder: KVCacheConfigurator) -> Any:
    config = builder.model_config
    if not config.is_hybrid_swa:
        return proceed()
    flags = get_schedule()
    return Sizing(
        PoolSplit(
            *_slot_bytes(builder),
            config.sliding_window_size,
            flags.page_size,
            flags.chunked_prefill_size,
            flags.swa_full_tokens_ratio,
            envs.SGLANG_SWA_EVICTION_INTERVAL.get(),
        )
    )


def build_wide(
    proceed: Callable[..., Any],
    builder: KVCacheConfigurator,
    full_tokens: int,
    window_tokens: int,
    pool_class: type,
) -> Any:
    config = builder.model_config

    def wide_pool(head_num: int, **options: Any) -> Any:
        # 0.5.17 would keep these pools from a trainer.
        options["enable_memory_saver"] = compat_args.view(builder.server_args).enable_memory_saver
        return pool_class(head_num=head_num * config.rows_per_token, **options)

    pools = proceed(mha_pool_class=wide_pool)
    pools.head_num *= config.rows_per_token
    pools.holds_any_request = True  # see `PoolSplit.least_tokens`
    full_bytes, window_bytes = _slot_bytes(builder)
    logger.info(
        "Hidden Decoding: %s. A token takes %d KV bytes in a window pool of %d tokens, and keeps "
        "%d once it has left the window.",
        config.row_window,
        window_bytes,
        window_tokens,
        full_bytes,
    )
    return pools

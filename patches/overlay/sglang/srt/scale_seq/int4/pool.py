"""sglang's pool holds a packed slot as one head of bytes, so whatever copies slots still works."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from sglang.srt.runtime_context import get_model
from sglang.srt.scale_seq.facts import INT4_POOL, slot_bytes
from sglang.srt.scale_seq.int4.calibration import Calibration
from sglang.srt.scale_seq.rules import kv

if TYPE_CHECKING:
    from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator
    from sglang.srt.model_executor.model_runner import ModelRunner


def choose_dtype(proceed: Callable[[], None], runner: ModelRunner) -> None:
    """The weights are loaded, and the memory that is left has not been measured."""
    if get_model().kv_cache_dtype != kv.INT4:
        return proceed()
    runner.kv_cache_dtype, runner.kv_cache_dtype_str = INT4_POOL, kv.INT4
    runner.scale_seq_calibration = Calibration(runner)


def price(proceed: Callable[[], int], _: Any, builder: KVCacheConfigurator, num_layers: int) -> int:
    if builder.kv_cache_dtype_str != kv.INT4:
        return proceed()
    return 2 * num_layers * _slot_bytes(builder)


def build(proceed: Callable[..., Any], builder: KVCacheConfigurator, _: int, kind: type) -> Any:
    return proceed(mha_pool_class=_packed(builder, kind))


def build_pair(
    proceed: Callable[..., Any], builder: KVCacheConfigurator, _: int, __: int, kind: type
) -> Any:
    """Of a model with a sliding window."""
    return proceed(mha_pool_class=_packed(builder, kind))


def _packed(builder: KVCacheConfigurator, kind: type) -> Callable[..., Any]:
    if builder.kv_cache_dtype != INT4_POOL:
        return kind
    size = _slot_bytes(builder)
    shape = {"head_num": 1, "head_dim": size, "v_head_dim": size}
    return lambda *arguments, **options: kind(*arguments, **options | shape)


def _slot_bytes(builder: KVCacheConfigurator) -> int:
    return slot_bytes(builder.model_config, builder.server_args.tp_size, INT4_POOL)

"""What a release takes away, and what a resume must put right.

On a GPU torch_memory_saver unmaps the memory. On a CPU the pages go back to the kernel. Either way
each tensor keeps its address and loses its contents.
"""

from __future__ import annotations

import ctypes
import logging
import mmap
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch

from sglang.srt.constants import GPU_MEMORY_TYPE_KV_CACHE as KV_CACHE
from sglang.srt.constants import GPU_MEMORY_TYPE_WEIGHTS as WEIGHTS
from sglang.srt.scale_seq.model.host_memory import is_on_host
from sglang.srt.scale_seq.weights.state import WeightState, weights_of
from sglang.srt.utils import is_cpu

if TYPE_CHECKING:
    from sglang.srt.managers.scheduler_components.weight_updater import (
        SchedulerWeightUpdaterManager,
    )
    from sglang.srt.model_executor.model_runner import ModelRunner

logger = logging.getLogger(__name__)


def saver_for_device(proceed: Callable[..., Any]) -> Any:
    return proceed(enable=False) if is_cpu() else proceed()


def release(proceed: Callable[[], Any], manager: SchedulerWeightUpdaterManager) -> Any:
    runner = manager.tp_worker.model_runner
    if (state := weights_of(runner)) is None:
        return proceed()
    before = set(manager.offload_tags)
    reply = proceed()
    tags = manager.offload_tags - before
    state.is_released = WEIGHTS in manager.offload_tags
    if not runner.server_args.enable_memory_saver:
        logger.warning("Hidden Decoding: a release frees nothing without --enable-memory-saver.")
        return reply
    if WEIGHTS in tags and not runner.server_args.enable_weights_cpu_backup:
        _lose_weights(runner, state)
    if KV_CACHE in tags and runner.device == "cpu":
        _drop_pages(_pool(manager))
    return reply


def await_kernels() -> None:
    torch.cuda.synchronize()


def resume(proceed: Callable[[], Any], manager: SchedulerWeightUpdaterManager) -> Any:
    runner = manager.tp_worker.model_runner
    if (state := weights_of(runner)) is None:
        return proceed()
    before = set(manager.offload_tags)
    reply = proceed()
    state.is_released = WEIGHTS in manager.offload_tags
    if KV_CACHE in before - manager.offload_tags:
        # Kernels read whole pages and padding reads slot 0, where a leftover NaN would spread.
        with torch.inference_mode():
            for tensor in _pool(manager):
                tensor.zero_()
    torch.get_device_module(runner.device).synchronize()
    return reply


def _lose_weights(runner: ModelRunner, state: WeightState) -> None:
    kept = state.extra_tables if is_on_host(runner.model.model.embed_tokens.tables) else set()
    state.lose(state.names - kept, "a release without --enable-weights-cpu-backup")
    if runner.device == "cpu":
        _drop_pages(runner.model.parameters())


def _pool(manager: SchedulerWeightUpdaterManager) -> list[torch.Tensor]:
    runner = manager.tp_worker.model_runner
    of_draft = manager.draft_worker.pool_tensors() if manager.draft_worker else []
    pool = runner.token_to_kv_pool
    parts = (pool.full_kv_pool, pool.swa_kv_pool) if runner.is_hybrid_swa else (pool,)
    layers = [layer for part in parts for layer in (*part.k_buffer, *part.v_buffer)]
    return [*layers, *of_draft, runner.req_to_token_pool.req_to_token]


def _drop_pages(tensors: Iterable[torch.Tensor]) -> None:
    """Free the pages that lie wholly inside each tensor. They read as zeros afterwards."""
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    for tensor in tensors:
        start = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
        end = (tensor.data_ptr() + tensor.nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
        if start < end:
            madvise(start, end - start, mmap.MADV_DONTNEED)

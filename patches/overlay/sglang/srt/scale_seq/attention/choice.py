"""Which class serves each `--attention-backend`."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from sglang.srt.scale_seq.config import ARCHITECTURE
from sglang.srt.scale_seq.facts import INT4_POOL

if TYPE_CHECKING:
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.model_executor.runner.prefill_cuda_graph_runner import PrefillCudaGraphRunner
    from sglang.srt.scale_seq.attention.base import RowBackend

# Each is imported when chosen, since a host has the kernels of only some.
BACKENDS = {
    "fa3": "attention.fa3:Fa3Backend",
    "flashinfer": "attention.flashinfer:FlashInferBackend",
    "triton": "attention.triton:TritonBackend",
    "torch_native": "attention.sdpa:SdpaBackend",
}
INT4_BACKENDS = {
    "fa3": "int4.fa3:Int4Fa3Backend",
    "triton": "int4.triton:Int4TritonBackend",
    "torch_native": "int4.sdpa:Int4SdpaBackend",
}


def backend_class(name: str, pool_dtype: torch.dtype) -> type[RowBackend]:
    table = INT4_BACKENDS if pool_dtype == INT4_POOL else BACKENDS
    kind: type[RowBackend] = pkgutil.resolve_name(f"sglang.srt.scale_seq.{table[name]}")
    return kind


def create_backend(proceed: Callable[[], Any], runner: ModelRunner, name: str) -> Any:
    # sglang turns a failed import of a model into a warning and loads another implementation.
    if (loaded := type(runner.model).__name__) != ARCHITECTURE:
        raise RuntimeError(f"{loaded} cannot serve a Hidden Decoding model")
    return backend_class(name, runner.kv_cache_dtype)(runner)


def zeroes_padding(proceed: Callable[[], bool], graphs: PrefillCudaGraphRunner) -> bool:
    return graphs.model_runner.model_config.is_scale_seq or proceed()

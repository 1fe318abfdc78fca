"""Which class serves each `--attention-backend`."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from sglang.srt.scale_seq.config import ARCHITECTURE

if TYPE_CHECKING:
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.model_executor.runner.prefill_cuda_graph_runner import PrefillCudaGraphRunner

# Each is imported when chosen, since a host has the kernels of only some.
BACKENDS = {
    "fa3": ("fa3", "Fa3Backend"),
    "flashinfer": ("flashinfer", "FlashInferBackend"),
    "triton": ("triton", "TritonBackend"),
    "torch_native": ("sdpa", "SdpaBackend"),
}


def create_backend(proceed: Callable[[], Any], runner: ModelRunner, name: str) -> Any:
    # sglang turns a failed import of a model into a warning and loads another implementation.
    if (loaded := type(runner.model).__name__) != ARCHITECTURE:
        raise RuntimeError(f"{loaded} cannot serve a Hidden Decoding model")
    module, class_name = BACKENDS[name]
    return getattr(importlib.import_module(f"{__package__}.{module}"), class_name)(runner)


def zeroes_padding(proceed: Callable[[], bool], graphs: PrefillCudaGraphRunner) -> bool:
    return graphs.model_runner.model_config.is_scale_seq or proceed()

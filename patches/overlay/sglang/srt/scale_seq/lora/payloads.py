"""An adapter that a trainer sends as tensors."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch

from sglang.srt.scale_seq.compat import lora as compat
from sglang.srt.scale_seq.lora.adapter import Adapter
from sglang.srt.scale_seq.lora.files import Saved
from sglang.srt.scale_seq.lora.settings import Settings
from sglang.srt.scale_seq.rules.checkpoint import BadCheckpoint
from sglang.srt.weight_sync.tensor_bucket import FlattenedTensorBucket

if TYPE_CHECKING:
    from sglang.srt.managers.io_struct import LoadLoRAAdapterFromTensorsReqInput, LoRAUpdateOutput
    from sglang.srt.managers.tp_worker import TpModelWorker


def load(
    proceed: Callable[[], LoRAUpdateOutput],
    worker: TpModelWorker,
    request: LoadLoRAAdapterFromTensorsReqInput,
) -> LoRAUpdateOutput:
    manager = worker.model_runner.lora_manager

    def build() -> tuple[Adapter, str]:
        tensors = getattr(worker, compat.UNPICKLE)(request.serialized_named_tensors).open()
        if request.load_format == "flattened_bucket":
            flat, metadata = tensors["flattened_tensor"], tensors["metadata"]
            bucket = FlattenedTensorBucket(flattened_tensor=flat, metadata=metadata)
            tensors = bucket.reconstruct_tensors()
        tensors = dict(tensors)
        if request.expected_checksums is not None:
            _check_sums(tensors, request.expected_checksums)
        return manager.assemble(Saved(Settings(request.config_dict), tensors))

    return manager.load(request.to_ref(), build)


def _check_sums(tensors: Mapping[str, Any], expected: Mapping[str, str]) -> None:
    found = {
        name: hashlib.sha256(
            tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
        ).hexdigest()
        for name, tensor in tensors.items()
    }
    if different := found.items() ^ expected.items():
        raise BadCheckpoint(f"{min(different)[0]} does not match expected_checksums; send it again")

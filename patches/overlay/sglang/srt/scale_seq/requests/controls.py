"""The control messages that must not reach the scheduler, from a route or from `sglang.Engine`."""

from __future__ import annotations

import logging
from pathlib import Path
from tempfile import TemporaryFile
from typing import TYPE_CHECKING, Any

import msgspec
from fastapi import HTTPException

from sglang.srt.constants import GPU_MEMORY_ALL_TYPES
from sglang.srt.scale_seq import values
from sglang.srt.scale_seq.errors import HELD_REQUESTS
from sglang.srt.scale_seq.facts import launch_of
from sglang.srt.scale_seq.rules.features import MEMORY_SAVER
from sglang.srt.scale_seq.weights.ordering import takes_memory
from sglang.srt.scale_seq.weights.pausing import holds_requests_in_place
from sglang.srt.utils import is_cpu

if TYPE_CHECKING:
    from sglang.srt.entrypoints.engine import Engine
    from sglang.srt.managers.tokenizer_manager import TokenizerManager

# By the name of the message's class. A release has only some of them.
_REFUSED = {
    "CheckpointReqInput": (
        "checkpoints of the process are not supported; use /release_memory_occupation, or stop "
        "the server."
    ),
    "InitWeightsSendGroupForRemoteInstanceReqInput SendWeightsToRemoteInstanceReqInput": (
        "sending weights to another server is not supported; start it from the checkpoint."
    ),
    "PluginWeightUpdateReqInput": (
        "weight transport plugins are not supported; use /update_weights_from_distributed."
    ),
    "AttachHiCacheStorageReqInput UpdateCacheLinkerReqInput": (
        "a storage backend cannot be attached later; launch with --hicache-storage-backend file."
    ),
    "ExpertDistributionReq": "the model has no experts to record; use /start_profile.",
}
_REASONS = {name: reason for names, reason in _REFUSED.items() for name in names.split()}
_OF_A_TRAINER = {
    "ReleaseMemoryOccupationReqInput": "releasing memory",
    "ResumeMemoryOccupationReqInput": "resuming memory",
    "CheckWeightsReqInput": "the weights checker",
    "UpdateWeightsFromIPCReqInput": "the checkpoint engine",
}
_LONGEST_SLEEP = 86_400
_LOGGING: dict[str, values.Rule] = {
    "log_requests_level": values.whole(0, 3),
    "log_requests_format": ("text or json", lambda value: value in ("text", "json")),
    "log_level": (
        "a level of Python's logging, such as info",
        lambda value: isinstance(logging.getLevelName(value.upper()), int),
    ),
}


class RefusedControl(HTTPException, ValueError):
    """HTTP 400, whether or not the route catches errors."""

    def __init__(self, reason: str) -> None:
        super().__init__(400, f"Hidden Decoding: {reason}")

    def __str__(self) -> str:
        return str(self.detail)


def check_control(manager: TokenizerManager, message: Any) -> None:
    """Raise `RefusedControl` for a message on its way to the scheduler."""
    kind = type(message).__name__
    if kind in _REASONS:
        raise RefusedControl(_REASONS[kind])
    if kind in _OF_A_TRAINER:
        _check_trainer(manager, message, _OF_A_TRAINER[kind])
    if kind == "ProfileReq":
        _check_profile(message)
    if kind == "SlowDownReqInput" and not (message.forward_sleep_time or 0) <= _LONGEST_SLEEP:
        raise RefusedControl(f"forward_sleep_time must be at most {_LONGEST_SLEEP} seconds.")
    # An update flushes the cache after it has changed the weights, and cannot while requests wait.
    # A broadcast is refused by the scheduler, which must first receive it from the trainer.
    flushes = getattr(message, "flush_cache", False) and "Distributed" not in kind
    if flushes and holds_requests_in_place(manager):
        raise RefusedControl(HELD_REQUESTS)


def check_logging(manager: TokenizerManager, message: Any) -> None:
    """A bad setting changes none of the others."""
    values.check(msgspec.structs.asdict(message), _LOGGING)


def check_rpc(engine: Engine, method: str) -> None:
    """A saved model would have fused tensors, which no accepted `--load-format` reads."""
    saves = method in ("save_sharded_model", "save_remote_model")
    if saves and engine.tokenizer_manager.model_config.is_scale_seq:
        raise RefusedControl(f"{method} is not supported; keep the safetensors checkpoint.")


def _check_trainer(manager: TokenizerManager, message: Any, feature: str) -> None:
    for obstacle in MEMORY_SAVER.obstacles(launch_of(manager.server_args, manager.model_config)):
        raise RefusedControl(f"{feature} {obstacle}")
    for tag in getattr(message, "tags", None) or ():
        if tag not in GPU_MEMORY_ALL_TYPES:
            raise RefusedControl(
                f"{tag!r} is no tag; give a list with any of {', '.join(GPU_MEMORY_ALL_TYPES)}."
            )
    if takes_memory(message) and holds_requests_in_place(manager):
        raise RefusedControl(
            "paused requests still need the weights and the pool; pause with mode retract, or "
            "continue and let them finish."
        )


def _check_profile(message: Any) -> None:
    activities, on_cpu = set(message.activities or ["CPU"]), is_cpu()
    known = ["CPU", "GPU"] if on_cpu else ["CPU", "GPU", "MEM", "CUDA_PROFILER"]
    if not activities <= set(known) or (on_cpu and "CPU" not in activities):
        raise RefusedControl(
            f"activities must be among {', '.join(known)}, and on a CPU server include CPU."
        )
    if message.profile_by_stage and not message.num_steps:
        raise RefusedControl("profile_by_stage needs num_steps; give the steps of each stage.")
    if "/" in f"{message.profile_prefix}{message.profile_id}":
        raise RefusedControl("profile_prefix and profile_id name a file; leave out the slash.")
    if message.output_dir:
        _check_folder(message.output_dir)


def _check_folder(folder: str) -> None:
    """The scheduler first writes there when the profile ends."""
    try:
        path = Path(folder).expanduser()
        path.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=path).close()
    except OSError as error:
        raise RefusedControl(f"output_dir cannot be written ({error}); choose another.") from None

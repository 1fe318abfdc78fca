"""What each kind of NVIDIA card can run. This is settled before any weight is loaded."""

from __future__ import annotations

import platform
from typing import TYPE_CHECKING

import torch

from sglang.srt.scale_seq.errors import Refused

if TYPE_CHECKING:
    from sglang.srt.server_args import ServerArgs

_AMPERE, _ADA, _HOPPER, _BLACKWELL = (8, 0), (8, 9), (9, 0), (10, 0)


def default_backend(args: ServerArgs, head_dim: int) -> str:
    if args.device == "cpu":
        return "torch_native"
    is_hopper = _HOPPER <= _capability(args) < _BLACKWELL
    return "fa3" if is_hopper and head_dim == 128 and _has_fa3_wheel() else "triton"


def runs_e4m3(args: ServerArgs) -> bool:
    """Whether K and V can be kept as fp8_e4m3."""
    oldest = _HOPPER if args.attention_backend == "fa3" else _ADA
    return args.device != "cpu" and _capability(args) >= oldest


def check(args: ServerArgs) -> None:
    """Refuse a card, KV dtype and backend that cannot work together."""
    capability, on_fa3 = _capability(args), args.attention_backend == "fa3"
    card = "a card of compute capability {}.{}".format(*capability)
    if capability < _AMPERE:  # sglang would change to float16 as it loads the model
        raise Refused(f"{card} has no bfloat16; use an Ampere or newer card, or --device cpu.")
    is_e4m3 = args.kv_cache_dtype == "fp8_e4m3"
    if is_e4m3 and capability < _ADA:
        raise Refused(
            f"--kv-cache-dtype fp8_e4m3 does not run on {card}; "
            "use --kv-cache-dtype fp8_e5m2 --attention-backend triton."
        )
    if on_fa3 and (capability >= _BLACKWELL or (is_e4m3 and capability < _HOPPER)):
        raise Refused(
            f"--attention-backend fa3{' with FP8 KV' * is_e4m3} does not run on {card}; "
            "use --attention-backend triton."
        )
    if on_fa3 and not _has_fa3_wheel():
        raise Refused(
            "--attention-backend fa3 is not in sglang's wheels for Arm; "
            "use --attention-backend triton."
        )


def _capability(args: ServerArgs) -> tuple[int, int]:
    """Of the first card that the server will use."""
    major, minor = torch.cuda.get_device_capability(args.base_gpu_id)
    return major, minor


def _has_fa3_wheel() -> bool:
    return platform.machine() != "aarch64"

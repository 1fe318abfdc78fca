"""Which launches of a prefill or a decode server are allowed."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from sglang.srt.environ import envs
from sglang.srt.scale_seq.compat.releases import within

if TYPE_CHECKING:
    from sglang.srt.server_args import ServerArgs

_BACKENDS = ("mooncake", "mooncake_tcp")

# Fields of ServerArgs, with the only value that they may have on a prefill or decode server.
FIXED: dict[str, object] = {
    "disaggregation_decode_allocation_policy": "early",
    "disaggregation_decode_enable_offload_kvcache": False,
    "disaggregation_decode_enable_radix_cache": False,
    "disaggregation_decode_host_receive_threshold": 0.0 if within("<0.5.22") else 1.0,
    "disaggregation_enable_kv_checksum": False,
    "enable_pd_role_switch": False,
    "optimistic_prefill_attempts": 0,
}
# Where a decode server parks a retracted request, in a release that has a choice. Its own would be
# a pinned pool, which no test covers and a CPU server cannot allocate.
_BACKUP_FIELD, _BACKUP = "disaggregation_decode_retraction_backup", "cpu_tensor"


def settings(args: ServerArgs) -> dict[str, str]:
    """The fields of `args` to change."""
    has_choice = args.disaggregation_mode == "decode" and hasattr(args, _BACKUP_FIELD)
    return {_BACKUP_FIELD: _BACKUP} if has_choice else {}


def refusals(args: ServerArgs) -> Iterator[str]:
    if args.disaggregation_mode == "null":
        return
    if args.disaggregation_transfer_backend not in _BACKENDS:
        yield (
            f"--disaggregation-transfer-backend {args.disaggregation_transfer_backend} is not "
            f"supported; use {' or '.join(_BACKENDS)}."
        )
    for field, usual in FIXED.items():
        if getattr(args, field, usual) != usual:
            yield (
                f"--{field.replace('_', '-')} is not supported with --disaggregation-mode; "
                "launch without one of them."
            )
    if (backup := getattr(args, _BACKUP_FIELD, None)) not in (None, _BACKUP):
        yield (f"--{_BACKUP_FIELD.replace('_', '-')} {backup} is not supported; use {_BACKUP}.")
    cpu_prefill = args.device == "cpu" and args.disaggregation_mode == "prefill"
    if cpu_prefill and not args.disable_overlap_schedule:  # it would record a CUDA event
        yield (
            "--disaggregation-mode prefill is not supported on cpu with the overlap scheduler; "
            "add --disable-overlap-schedule."
        )
    if envs.SGLANG_DISAGG_STAGING_BUFFER.get():
        yield ("SGLANG_DISAGG_STAGING_BUFFER is not supported; unset it.")


def reserved_tokens(args: ServerArgs) -> int:
    """The room beyond its prompt without which a decode server never admits a request."""
    return int(args.num_reserved_decode_tokens) if args.disaggregation_mode == "decode" else 0

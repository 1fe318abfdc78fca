"""Stops the start on a flag that no test shows to be right, or that nobody has classed."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch

from sglang.srt.scale_seq import switches
from sglang.srt.scale_seq.attention.choice import BACKENDS
from sglang.srt.scale_seq.disaggregation import flags as disaggregation
from sglang.srt.scale_seq.errors import Refused
from sglang.srt.scale_seq.facts import card_of, launch_of
from sglang.srt.scale_seq.rules import cards, features
from sglang.srt.scale_seq.rules.flags import accepted, inert, refused

if TYPE_CHECKING:
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.server_args import ServerArgs

# Switches that change the pool, the cache, the graphs or the way in for requests.
_OFF_IN_ENVIRONMENT = """
SGLANG_USE_HND_KVCACHE SGLANG_ENABLE_POST_CAPTURE_KV_SIZING SGLANG_EXPERIMENTAL_CPP_RADIX_TREE
SGLANG_ENABLE_UNIFIED_RADIX_TREE SGLANG_USE_BREAKABLE_CUDA_GRAPH SGLANG_ENABLE_CUDA_GRAPH_DEDUP
SGLANG_ENABLE_METADATA_GLUE_GRAPH SGLANG_ENABLE_GRAPH_POOL_BORROW SGLANG_ENABLE_GRAPH_POOL_PRECARVE
SGLANG_ENABLE_WEIGHT_LOADER_V2 SGLANG_RUST_SERVER
"""

# Of a slot's K in one layer. A copy from the host cache may stage that much in shared memory.
_MAX_HOST_CACHE_KIB = 32

_PHASE_BACKENDS = ("prefill_attention_backend", "decode_attention_backend")

_SPELLINGS = {
    "ep_join_mode": "--elastic-ep-join-mode",
    "fp8_gemm_runner_backend": "--fp8-gemm-backend",
}


def _flag(field: str) -> str:
    return _SPELLINGS.get(field, "--" + field.replace("_", "-"))


def classed_fields() -> set[str]:
    texts = [accepted.TESTED, *(accepted.INDEPENDENT | inert.INERT | refused.OFF).values()]
    return {*" ".join(texts).split(), *refused.ALLOWED, *_PHASE_BACKENDS, *disaggregation.FIXED}


def check_classed(given: Iterable[str]) -> None:
    """`given` are the fields that differ from their defaults."""
    if unknown := sorted(set(given) - classed_fields() - switches.allowed_fields()):
        flags = [_flag(field) for field in unknown]
        raise Refused(
            f"nobody has checked {' '.join(flags)} against a token of several rows; launch "
            f"without, or vouch for your own with {switches.ALLOW_FLAGS}={','.join(flags)}."
        )


def check_flags(args: ServerArgs, model_config: ModelConfig) -> None:
    """Refuse what was asked for. This runs before sglang resolves the flags, and again after."""
    if torch.version.hip and args.device != "cpu":
        raise Refused("ROCm is not supported; use an NVIDIA GPU, or --device cpu.")
    for reason, fields in refused.OFF.items():
        for field in fields.split():
            if getattr(args, field, None):
                raise Refused(f"{_flag(field)} {reason}; launch without it.")
    for field, allowed in refused.ALLOWED.items():
        value = getattr(args, field, allowed[0])
        if value not in allowed:
            choices = ", ".join(str(choice) for choice in allowed if choice is not None)
            way_out = f"leave it out or use {choices}" if choices else "launch without it"
            raise Refused(f"{_flag(field)} {value} is not supported; {way_out}.")
    for refusal in features.refusals(launch_of(args, model_config)):
        raise Refused(refusal)
    for name in _OFF_IN_ENVIRONMENT.split():
        if switches.is_true(name):
            raise Refused(f"{name} is not supported; unset it.")
    if args.page_size is not None and (args.page_size < 1 or args.page_size & (args.page_size - 1)):
        raise Refused(f"--page-size {args.page_size} is not supported; use a power of two.")
    switches.tables_on_host()
    switches.cascade_mode()
    switches.interleaves()
    switches.extra_tables_are_frozen()
    switches.body_limit_factor()
    disaggregation.check_flags(args)


def check_resolved(args: ServerArgs, model_config: ModelConfig) -> None:
    """Refuse what the flags came to."""
    check_flags(args, model_config)
    if args.chunked_prefill_size <= 0 or args.chunked_prefill_size % args.page_size:
        raise Refused(
            f"--chunked-prefill-size {args.chunked_prefill_size} is not a whole number of pages; "
            f"use a multiple of {args.page_size}."
        )
    on_cpu = args.device == "cpu"
    dtype = "float32" if on_cpu else "bfloat16"
    if model_config.dtype != getattr(torch, dtype):
        raise Refused(f"--dtype {args.dtype} is not supported on {args.device}; use {dtype}.")
    _check_attention(args, on_cpu)
    if card := card_of(args):
        if refusal := card.refusal(args.kv_cache_dtype, args.attention_backend):
            raise Refused(refusal)
        _check_gpu(args, model_config)


def _check_attention(args: ServerArgs, on_cpu: bool) -> None:
    backend = args.attention_backend
    usable = [name for name in BACKENDS if (name == "torch_native") == on_cpu]
    if backend not in usable:
        raise Refused(
            f"--attention-backend {backend} is not supported on {args.device}; "
            f"use {', '.join(usable)}."
        )
    for field in _PHASE_BACKENDS:
        if getattr(args, field) not in (None, backend):
            raise Refused(f"{_flag(field)} is not supported; use --attention-backend for both.")


def _check_gpu(args: ServerArgs, model_config: ModelConfig) -> None:
    head_dim, backend = model_config.head_dim, args.attention_backend
    if backend not in (usable := cards.HEAD_SIZES.get(head_dim, ())):
        way_out = f"--attention-backend {usable[0]}" if usable else "--device cpu"
        raise Refused(f"head_dim {head_dim} is not supported on {backend}; use {way_out}.")
    slot_heads = model_config.rows_per_token * model_config.get_num_kv_heads(args.tp_size)
    slot_bytes = slot_heads * head_dim * (1 if args.kv_cache_dtype.startswith("fp8") else 2)
    if args.enable_hierarchical_cache and slot_bytes > _MAX_HOST_CACHE_KIB * 1024:
        raise Refused(
            "--enable-hierarchical-cache is not supported when a token's K takes over "
            f"{_MAX_HOST_CACHE_KIB} KiB a layer; launch without it, or raise --tp-size."
        )
    for phase, usual in (("decode", "full"), ("prefill", "breakable")):
        backend = getattr(args.cuda_graph_config, phase).backend
        if backend not in (usual, "disabled"):
            raise Refused(
                f"--cuda-graph-backend-{phase} {backend} is not supported; use {usual} or disabled."
            )

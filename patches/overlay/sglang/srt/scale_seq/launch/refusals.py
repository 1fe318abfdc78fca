"""Why a launch cannot start: a flag that no test shows to be right, or that nobody has classed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

import torch

from sglang.srt.scale_seq import switches
from sglang.srt.scale_seq.config import stopping_the_start
from sglang.srt.scale_seq.disaggregation import flags as disaggregation
from sglang.srt.scale_seq.errors import Refused
from sglang.srt.scale_seq.facts import card_of, launch_of
from sglang.srt.scale_seq.launch.adjustments import GRAPH_BACKENDS, usable_backends
from sglang.srt.scale_seq.rules import cards, features, kv
from sglang.srt.scale_seq.rules.flags import (
    PHASE_BACKENDS,
    accepted,
    adjusted,
    inert,
    refused,
    spelling,
)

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

_DTYPES = {"cpu": ("float32", "float"), "cuda": ("bfloat16",)}
_SWITCHES = (
    *(switches.tables_on_host, switches.cascade_mode, switches.interleaves),
    *(switches.extra_tables_are_frozen, switches.body_limit_factor, switches.always_speculates),
)
Reasons = Iterator[str]


def classed_fields() -> set[str]:
    texts = [accepted.TESTED, *(accepted.INDEPENDENT | inert.INERT | refused.OFF).values()]
    names = " ".join([*texts, adjusted.OFF]).split()
    return {*names, *refused.ALLOWED, *adjusted.ALLOWED, *PHASE_BACKENDS, *disaggregation.FIXED}


def stop_for(reasons: Iterable[str]) -> None:
    if found := list(dict.fromkeys(reasons)):
        raise Refused(*found)


def caught(check: Callable[..., object], *arguments: object) -> Reasons:
    """For a check that stops at its first fault."""
    try:
        with stopping_the_start():
            check(*arguments)
    except Refused as refusal:
        yield from refusal.reasons


def of_unclassed(given: Iterable[str]) -> Reasons:
    """`given` are the fields that differ from their defaults."""
    if unknown := sorted(set(given) - classed_fields() - switches.allowed_fields()):
        flags = [spelling(field) for field in unknown]
        yield (
            f"nobody has checked {' '.join(flags)} against a token of several rows; launch "
            f"without, or vouch for your own with {switches.ALLOW_FLAGS}={','.join(flags)}."
        )


def of_flags(args: ServerArgs, model_config: ModelConfig) -> Reasons:
    """This runs before sglang resolves the flags, and again after."""
    if torch.version.hip and args.device != "cpu":
        yield "ROCm is not supported; use an NVIDIA GPU, or --device cpu."
    for reason, fields in (refused.OFF | {"is not available": adjusted.OFF}).items():
        for field in fields.split():
            if getattr(args, field, None):
                yield f"{spelling(field)} {reason}; launch without it."
    for field, allowed in (refused.ALLOWED | adjusted.ALLOWED).items():
        value = getattr(args, field, allowed[0])
        if value not in allowed:
            choices = ", ".join(str(choice) for choice in allowed if choice is not None)
            way_out = f"leave it out or use {choices}" if choices else "launch without it"
            yield f"{spelling(field)} {value} is not supported; {way_out}."
    yield from features.refusals(launch_of(args, model_config))
    for name in filter(switches.is_true, _OFF_IN_ENVIRONMENT.split()):
        yield f"{name} is not supported; unset it."
    if args.page_size is not None and args.page_size < 1:
        yield f"--page-size {args.page_size} is not supported; use a power of two."
    dtypes = _DTYPES.get(args.device, (args.dtype,))
    if args.dtype not in ("auto", *dtypes):
        yield f"--dtype {args.dtype} is not supported on {args.device}; use {dtypes[0]}."
    for switch in _SWITCHES:
        yield from caught(switch)
    yield from disaggregation.refusals(args)
    if args.kv_cache_dtype == kv.INT4 and (problem := kv.int4_refusal(model_config.head_dim)):
        yield problem
    if card := card_of(args):
        yield from _of_card(args, model_config, card)


def of_resolved(args: ServerArgs, model_config: ModelConfig) -> Reasons:
    """What sglang, or a setting in JSON, has made of the flags."""
    yield from of_flags(args, model_config)
    if args.chunked_prefill_size <= 0 or args.chunked_prefill_size % args.page_size:
        yield (
            f"--chunked-prefill-size {args.chunked_prefill_size} is not a whole number of pages; "
            f"use a multiple of {args.page_size}."
        )
    if model_config.dtype != getattr(torch, dtype := _DTYPES[args.device][0]):
        yield f"--dtype {args.dtype} is not supported on {args.device}; use {dtype}."
    usable = usable_backends(args, model_config)
    for field in ("attention_backend", *PHASE_BACKENDS):
        if (backend := getattr(args, field) or args.attention_backend) not in usable:
            yield f"{spelling(field)} {backend} is not supported here; use {' or '.join(usable)}."
    for phase, usual in GRAPH_BACKENDS.items() if args.device != "cpu" else ():
        if (backend := getattr(args.cuda_graph_config, phase).backend) not in (usual, "disabled"):
            yield f"{backend} graphs are not supported for {phase}; use {usual} or disabled."


def _of_card(args: ServerArgs, model_config: ModelConfig, card: cards.Card) -> Reasons:
    yield from filter(None, [card.refusal(args.kv_cache_dtype)])
    if (head_dim := model_config.head_dim) not in cards.HEAD_SIZES:
        yield f"head_dim {head_dim} is not supported on a GPU; use --device cpu."
    slot_heads = model_config.rows_per_token * model_config.get_num_kv_heads(args.tp_size)
    slot_bytes = kv.slot_bytes(kv.bits_of(args.kv_cache_dtype), slot_heads, head_dim)
    if args.enable_hierarchical_cache and slot_bytes > _MAX_HOST_CACHE_KIB * 1024:
        yield (
            "--enable-hierarchical-cache is not supported when a token's K takes over "
            f"{_MAX_HOST_CACHE_KIB} KiB a layer; launch without it, or raise --tp-size."
        )
    loses_weights = args.enable_memory_saver and not args.enable_weights_cpu_backup
    if loses_weights and args.quantization == "fp8" and not card.has_fp8:
        yield (
            "--quantization fp8 takes no updates before compute capability 8.9, so a release would "
            "lose the weights; add --enable-weights-cpu-backup, or launch without one of the two."
        )

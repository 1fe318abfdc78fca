"""A setting that changes only speed, and that we cannot honour, becomes the nearest that we can."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from sglang.srt.scale_seq.attention.choice import BACKENDS
from sglang.srt.scale_seq.compat import args as compat_args
from sglang.srt.scale_seq.facts import card_of, launch_of
from sglang.srt.scale_seq.rules import cards, features
from sglang.srt.scale_seq.rules.flags import PHASE_BACKENDS, adjusted, spelling
from sglang.srt.scale_seq.speculation import flags as speculation

if TYPE_CHECKING:
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.server_args import ServerArgs

logger = logging.getLogger(__name__)

Changes = Iterator[tuple[str, Any]]
GRAPH_BACKENDS = {"decode": "full", "prefill": "breakable"}


def adjust(server_args: ServerArgs, model_config: ModelConfig) -> None:
    args, defaults = compat_args.view(server_args), compat_args.defaults(server_args)
    changes = dict(_unhonoured(args, defaults)) | dict(_replicas(args)) | dict(_pages(args))
    changes |= dict(_graphs(args)) | dict(_attention(args, model_config))
    changes |= dict(speculation.nearest(args, defaults, model_config))
    for field, value in changes.items():
        flag, asked = spelling(field), getattr(args, field)
        if asked != value and asked != defaults[field]:
            wanted = flag if asked is True else f"{flag} {asked}"
            used = "going on without it" if value in (None, False) else f"using {value}"
            logger.warning("Hidden Decoding: %s is not available here; %s.", wanted, used)
    compat_args.change(server_args, changes)


def usable_backends(args: ServerArgs, model_config: ModelConfig) -> list[str]:
    if (card := card_of(args)) is None:
        return ["torch_native"]
    lacks_flashinfer = any(features.FLASHINFER.obstacles(launch_of(args, model_config)))
    return [
        name
        for name in cards.HEAD_SIZES.get(model_config.head_dim, ())
        if name in BACKENDS
        and not (name == "flashinfer" and lacks_flashinfer)
        and card.runs(name, args.kv_cache_dtype)
    ]


def _unhonoured(args: ServerArgs, defaults: dict[str, Any]) -> Changes:
    for field in adjusted.OFF.split():
        if getattr(args, field, None):
            yield field, defaults[field]
    for field, allowed in adjusted.ALLOWED.items():
        if getattr(args, field, allowed[0]) not in allowed:
            yield field, allowed[0]


def _replicas(args: ServerArgs) -> Changes:
    """DP attention shares out the cards of --tp-size, and so do the replicas in its place."""
    count = getattr(args, "attn_dp_size", 1)
    if count > 1:
        yield "dp_size", args.dp_size * count
    elif getattr(args, "enable_dp_attention", False):
        count = args.dp_size
    if count > 1:
        yield "tp_size", max(args.tp_size // count, 1)


def _pages(args: ServerArgs) -> Changes:
    if args.page_size and args.page_size > 0:
        yield "page_size", 1 << (args.page_size.bit_length() - 1)


def _graphs(args: ServerArgs) -> Changes:
    for phase, usual in GRAPH_BACKENDS.items():
        if getattr(args, field := f"cuda_graph_backend_{phase}") not in (None, "disabled", usual):
            yield field, usual


def _attention(args: ServerArgs, model_config: ModelConfig) -> Changes:
    """One backend serves both phases."""
    usable, card = usable_backends(args, model_config), card_of(args)
    fields = ("attention_backend", *PHASE_BACKENDS)
    wanted = [getattr(args, field) for field in fields]
    wanted += [card.default_backend(model_config.head_dim)] if card else []
    if chosen := next((name for name in (*wanted, "triton", *usable) if name in usable), None):
        yield "attention_backend", chosen
        yield from ((field, chosen) for field in PHASE_BACKENDS if getattr(args, field))

"""Launch settings whose cost follows rows. The flags themselves stay in tokens."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Any

from sglang.srt.scale_seq.rules import budgets
from sglang.srt.scale_seq.rules.budgets import Budgets, whole_pages

if TYPE_CHECKING:
    from sglang.srt.server_args import ServerArgs

logger = logging.getLogger(__name__)


def settings(args: ServerArgs, num_streams: int, memory_mb: float | None) -> dict[str, Any]:
    """The fields of `args` to change: defaults in rows, and a bound on any one forward pass."""
    budget = Budgets(num_streams, memory_mb and memory_mb / 1024)
    max_tokens = 2 * budget.forward_tokens
    # On the CPU there are no pages, since sglang's paged allocator is written in Triton.
    page_size = args.page_size or (1 if args.device == "cpu" else budget.page_size)

    chunk = args.chunked_prefill_size
    if chunk is None:
        chunk = whole_pages(budget.forward_tokens, page_size)
    elif not 0 < chunk <= max(max_tokens, page_size):
        largest = whole_pages(max_tokens, page_size)
        chunk = _override("--chunked-prefill-size", chunk, largest, num_streams)
    elif chunk % page_size:
        logger.warning("Hidden Decoding: a chunk is whole pages, so %d tokens are rounded.", chunk)
        chunk = whole_pages(chunk, page_size)

    requests = args.max_running_requests
    if requests is None:
        requests = budget.running_requests * args.dp_size
    elif requests > max_tokens * args.dp_size:
        requests = _override(
            "--max-running-requests", requests, max_tokens * args.dp_size, num_streams
        )

    changes = {
        "page_size": page_size,
        "chunked_prefill_size": chunk,
        "max_prefill_tokens": min(args.max_prefill_tokens or max_tokens, max_tokens),
        "max_running_requests": requests,
    }
    if args.device != "cpu":
        changes |= _graph_sizes(args, budget, chunk)
    return changes


def activation_rows(args: ServerArgs, num_streams: int) -> int:
    """What sglang's activation reserve must count: the largest forward pass that it can make."""
    decodes_only = args.disaggregation_mode == "decode"
    num_tokens = args.max_running_requests if decodes_only else args.chunked_prefill_size
    return budgets.activation_rows(num_tokens, num_streams)


def _override(flag: str, asked: int, granted: int, num_streams: int) -> int:
    logger.warning(
        "Hidden Decoding: using %s %d instead of %d, so that the activations of one forward pass "
        "(%d rows a token) fit in memory.",
        flag,
        granted,
        asked,
        num_streams,
    )
    return granted


def _graph_sizes(args: ServerArgs, budget: Budgets, chunk: int) -> dict[str, Any]:
    """Sizes for the graphs that the user has not sized."""
    given = args.cuda_graph_config or {}
    given = given if isinstance(given, dict) else given.to_dict()
    sized = {phase for phase, fields in given.items() if {"bs", "max_bs"} & set(fields)}
    changes: dict[str, Any] = {}
    if not (args.cuda_graph_max_bs_decode or args.cuda_graph_bs_decode or "decode" in sized):
        changes["cuda_graph_max_bs_decode"] = budget.largest_decode_graph
        if not (args.speculative_algorithm or args.disable_cuda_graph_padding):
            changes["cuda_graph_bs_decode"] = budget.decode_graphs()
    if not (args.cuda_graph_bs_prefill or "prefill" in sized):
        largest = min(
            args.cuda_graph_max_bs_prefill or chunk, args.max_total_tokens or chunk, chunk
        )
        changes["cuda_graph_bs_prefill"] = budget.prefill_graphs(largest)
    return changes

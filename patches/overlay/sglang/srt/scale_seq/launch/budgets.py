"""Launch settings whose cost follows rows. The flags themselves stay in tokens."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Any

from sglang.srt.scale_seq.launch import cards

if TYPE_CHECKING:
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.server_args import ServerArgs

logger = logging.getLogger(__name__)

_PAGE_ROWS = 128  # one tile of keys, which FA3 then loads in one piece
# Longer prefills keep the GPU busy without a graph, and would only pay for its padding.
_PREFILL_GRAPH_ROWS = (*range(32, 256, 32), *range(256, 2049, 128))
_MAX_DECODE_GRAPH_ROWS = 2048
_DOUBLING_ROWS = 256  # up to here, a product is faster padded to a power of two rows
_MAX_DECODE_GRAPH_REQUESTS = 256
_MAX_DEFAULT_REQUESTS = 2048
_MIN_ACTIVATION_ROWS = 2048


def default_forward_rows(memory_mb: float | None) -> int:
    """The rows of one forward pass: what sglang gives a plain model in tokens, by memory."""
    if memory_mb is None:
        return 4096
    limits = ((35, 2048), (60, 4096), (160, 8192))
    return next((rows for gigabytes, rows in limits if memory_mb < gigabytes * 1024), 16384)


def settings(
    args: ServerArgs, model_config: ModelConfig, memory_mb: float | None
) -> dict[str, Any]:
    """The fields of `args` to change: defaults in rows, and a bound on any one forward pass."""
    num_streams = model_config.rows_per_token
    default_tokens = default_forward_rows(memory_mb) // num_streams
    max_tokens = 2 * default_tokens
    page_size = args.page_size or _default_page_size(args.device, num_streams)

    def whole_pages(num_tokens: int) -> int:
        return max(num_tokens // page_size, 1) * page_size

    chunk = args.chunked_prefill_size
    if chunk is None:
        chunk = whole_pages(default_tokens)
    elif not 0 < chunk <= max(max_tokens, page_size):
        chunk = _override("--chunked-prefill-size", chunk, whole_pages(max_tokens), num_streams)
    requests = args.max_running_requests
    if requests is None:
        requests = min(default_tokens, _MAX_DEFAULT_REQUESTS) * args.dp_size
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
    if not (args.attention_backend or args.prefill_attention_backend):
        changes["attention_backend"] = cards.default_backend(args, model_config.head_dim)
    if args.device != "cpu":
        changes |= _graph_sizes(args, num_streams, chunk, default_tokens)
    return changes


def activation_rows(args: ServerArgs, num_streams: int) -> int:
    """What sglang's activation reserve must count: the largest forward pass that it can make."""
    decodes_only = args.disaggregation_mode == "decode"
    num_tokens = args.max_running_requests if decodes_only else args.chunked_prefill_size
    return int(max(num_tokens * num_streams, _MIN_ACTIVATION_ROWS))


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


def _default_page_size(device: str, num_streams: int) -> int:
    if device == "cpu":  # sglang's paged allocator is written in Triton
        return 1
    return _PAGE_ROWS // num_streams if _PAGE_ROWS % num_streams == 0 else 16


def _graph_sizes(
    args: ServerArgs, num_streams: int, chunk: int, default_tokens: int
) -> dict[str, Any]:
    """Sizes for the graphs that the user has not sized."""
    given = args.cuda_graph_config or {}
    given = given if isinstance(given, dict) else given.to_dict()
    sized = {phase for phase, fields in given.items() if {"bs", "max_bs"} & set(fields)}
    changes: dict[str, Any] = {}
    if not (args.cuda_graph_max_bs_decode or args.cuda_graph_bs_decode or "decode" in sized):
        limits = (_MAX_DECODE_GRAPH_ROWS // num_streams, _MAX_DECODE_GRAPH_REQUESTS)
        most = changes["cuda_graph_max_bs_decode"] = min(*limits, default_tokens // 4)
        if not (args.speculative_algorithm or args.disable_cuda_graph_padding):
            changes["cuda_graph_bs_decode"] = _decode_sizes(most, num_streams)
    if not (args.cuda_graph_bs_prefill or "prefill" in sized):
        largest = min(
            args.cuda_graph_max_bs_prefill or chunk, args.max_total_tokens or chunk, chunk
        )
        sizes = {min(-(-rows // num_streams), largest) for rows in _PREFILL_GRAPH_ROWS}
        changes["cuda_graph_bs_prefill"] = sorted(sizes)
    return changes


def _decode_sizes(most: int, num_streams: int) -> list[int]:
    sizes = [1]
    while sizes[-1] < most:
        size = sizes[-1]
        doubles = size < 8 or 2 * size * num_streams <= _DOUBLING_ROWS
        sizes.append(min(2 * size if doubles else size + 8, most))
    return sizes

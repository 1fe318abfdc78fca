"""The length of an interleaved chunk. A token costs more the more context it attends to."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from sglang.srt.runtime_context import get_exec
from sglang.srt.scale_seq.compat.scheduler import prefix_tokens
from sglang.srt.scale_seq.config import num_streams
from sglang.srt.scale_seq.scheduler.interleave.order import interleaves
from sglang.srt.scale_seq.state import PrefillBatchState, state_of
from sglang.srt.utils import is_cpu

if TYPE_CHECKING:
    from transformers import PretrainedConfig

_SHARE = 0.72  # of a whole chunk's GEMMs: about 115 ms for the 8B shape on an H100
_WEIGHTS_OF_8B = 6.9e9  # in its layers
_ATTENTION_SPEED = 0.875  # in operations a second, as a share of the GEMMs'
_LEAST_ROWS = 128  # fewer would take no less time
_WAVE_ROWS = 512  # their attention, with 32 heads, has a tile for nearly each SM of an H100


def chunk_tokens(
    config: PretrainedConfig, chunk: int, page: int, context: int, on_gpu: bool
) -> int:
    """The whole pages after `context` tokens that one such chunk takes. All counts are tokens.

    On a GPU a smaller model may pause as long as the 8B. Shorter chunks would cost their launches.
    """
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    attended, streams = heads * config.head_dim, num_streams(config)
    widths = 2 * (attended + kv_heads * config.head_dim) + 3 * config.intermediate_size
    # The context at which a token's attention takes as long as its GEMMs.
    doubling = _ATTENTION_SPEED * config.hidden_size * widths / (2 * attended * streams)
    weights = config.num_hidden_layers * config.hidden_size * widths
    work = _SHARE * chunk * (max(_WEIGHTS_OF_8B / weights, 1) if on_gpu else 1)
    # The root of tokens * (1 + (context + tokens / 2) / doubling) = work.
    start = doubling + context
    tokens = (start**2 + 2 * doubling * work) ** 0.5 - start
    if tokens * streams >= 2 * _WAVE_ROWS:
        tokens = tokens * streams // _WAVE_ROWS * _WAVE_ROWS // streams
    pages = max(int(tokens) // page, -(-_LEAST_ROWS // (streams * page)))
    return min(chunk, pages * page)


def shorten(adder: Any, req: Any) -> None:
    """Before a request joins a prefill. The longest context among them sets the batch's length."""
    if adder.rem_chunk_tokens is None or not interleaves(adder.running_batch):
        return
    if get_exec().deterministic.enable_deterministic_inference:  # its chunks must end in step
        return
    state = state_of(adder, PrefillBatchState)
    if not state.chunk_tokens:
        state.chunk_tokens = state.limit_tokens = adder.rem_chunk_tokens
    chunk, limit = state.chunk_tokens, state.limit_tokens
    config, on_gpu = adder.running_batch.model_config.hf_config, not is_cpu()
    context = prefix_tokens(req) + req.host_hit_length
    shorter = min(limit, chunk_tokens(config, chunk, adder.page_size, context, on_gpu))
    adder.rem_chunk_tokens = max(adder.rem_chunk_tokens - (limit - shorter), 0)
    state.limit_tokens = shorter

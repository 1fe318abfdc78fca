"""Which requests a Hidden Decoding server takes. Its pool is often smaller than its context."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Any

from sglang.srt.scale_seq.config import is_scale_seq
from sglang.srt.scale_seq.errors import Refused
from sglang.srt.scale_seq.launch.disaggregation import reserved_tokens
from sglang.srt.scale_seq.serving.request_fields import check_values

if TYPE_CHECKING:
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.managers.tokenizer_manager import TokenizerManager

logger = logging.getLogger(__name__)


def fit_scheduler(scheduler: Scheduler) -> None:
    """Lower the scheduler's limit to the prompts that it can really admit, and say so."""
    config = scheduler.model_config
    if not is_scale_seq(config.hf_config):
        return
    # Admission wants a spare page beyond the prompt and its output. A longer prompt would pass
    # sglang's own check and then wait for ever.
    pool_tokens = scheduler.max_total_num_tokens
    spare = scheduler.page_size + max(scheduler.page_size, reserved_tokens(scheduler.server_args))
    longest = min(scheduler.max_req_input_len - 1, pool_tokens - spare)
    if longest < 1:
        raise Refused(
            f"a pool of {pool_tokens} tokens holds no request; raise --max-total-tokens or "
            "--mem-fraction-static, or lower --page-size."
        )
    scheduler.max_req_input_len = longest + 1  # the first length that is refused
    # Our kernels tile keys at fixed positions, so deterministic mode needs no aligned chunks.
    # sglang's 4096 tokens are more than a chunk, which would never be scheduled.
    scheduler.truncation_align_size = None

    row_size = 2 * config.num_hidden_layers * config.get_total_num_kv_heads() * config.head_dim
    row_bytes = row_size * scheduler.tp_worker.model_runner.kv_cache_dtype.itemsize
    logger.info(
        "Hidden Decoding: n=%d, %d KV bytes a token, a pool of %d tokens, "
        "prompts of up to %d tokens.",
        config.rows_per_token,
        config.rows_per_token * row_bytes,
        pool_tokens,
        longest,
    )


def check_request(manager: TokenizerManager, request: Any, input_ids: list[int] | None) -> None:
    """Raise `ValueError`, which is HTTP 400. With `--allow-auto-truncate`, cut `input_ids`."""
    config = manager.model_config
    if not is_scale_seq(config.hf_config):
        return
    if not input_ids:
        raise ValueError("The prompt is empty; send at least one token.")
    check_values(manager, request, len(input_ids))
    if not 0 <= min(input_ids) <= max(input_ids) < config.vocab_size:
        raise ValueError(f"input_ids must lie between 0 and {config.vocab_size - 1}.")
    longest = manager.max_req_input_len - 1
    if len(input_ids) <= longest:
        return
    if not manager.server_args.allow_auto_truncate:
        raise ValueError(
            f"The prompt has {len(input_ids)} tokens, and the longest that fits this server's KV "
            f"pool and context length has {longest}. Shorten it, or launch with "
            "--allow-auto-truncate."
        )
    logger.warning("Truncating a prompt of %d tokens to %d.", len(input_ids), longest)
    del input_ids[longest:]


def cut_output_to_pool(manager: TokenizerManager, request: Any, input_ids: list[int]) -> None:
    """Most outputs end long before their limit. One that outgrows the pool ends with `length`."""
    config, sampling = manager.model_config, request.sampling_params
    asked = sampling.get("max_new_tokens")
    if not is_scale_seq(config.hf_config) or asked is None:
        return
    room = manager.max_req_len - len(input_ids)
    context_tokens = getattr(manager, "context_len", config.context_len)  # see reports.py
    if room < asked <= context_tokens - len(input_ids):
        fewest = sampling.get("min_new_tokens") or 0
        cut = {"max_new_tokens": room, "min_new_tokens": min(fewest, room)}
        if fewest <= asked:  # else sglang refuses it
            request.sampling_params = sampling | cut  # the prompts of a batch share theirs

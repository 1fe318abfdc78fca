"""Which requests the scheduler admits. Its pool is often smaller than its context."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

from sglang.srt.scale_seq.disaggregation.flags import reserved_tokens
from sglang.srt.scale_seq.errors import Refused
from sglang.srt.scale_seq.facts import slot_bytes

if TYPE_CHECKING:
    from sglang.srt.managers.scheduler import Scheduler

logger = logging.getLogger(__name__)


def fit_scheduler(scheduler: Scheduler) -> None:
    """Lower the scheduler's limit to the prompts that it can really admit, and say so."""
    config = scheduler.model_config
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

    pool_dtype = scheduler.tp_worker.model_runner.kv_cache_dtype
    logger.info(
        "Hidden Decoding: n=%d, %d KV bytes a token, a pool of %d tokens, "
        "prompts of up to %d tokens.",
        config.rows_per_token,
        2 * config.num_hidden_layers * slot_bytes(config, 1, pool_dtype),
        pool_tokens,
        longest,
    )

"""The one check of each prompt once it is tokens. The pool is often smaller than the context."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Any

from sglang.srt.scale_seq import values
from sglang.srt.scale_seq.compat.releases import within
from sglang.srt.scale_seq.config import labels_of
from sglang.srt.scale_seq.values import whole

if TYPE_CHECKING:
    from sglang.srt.managers.tokenizer_manager import TokenizerManager

logger = logging.getLogger(__name__)

_REFUSES_LONG_OUTPUT = within(">=1.0.1")  # a max_new_tokens above the pool


def check(manager: TokenizerManager, request: Any, input_ids: list[int] | None) -> None:
    """For a classifier, or with `--allow-auto-truncate`, this may cut `input_ids`."""
    if not input_ids:
        raise ValueError("The prompt is empty; send at least one token.")
    vocab_size = manager.model_config.vocab_size
    rules = {
        "top_logprobs_num": whole(0, vocab_size),
        "logprob_start_len": whole(-1),
        "priority": whole(-(2**63), 2**63 - 1),
    }
    # A turn of a session also has its history.
    if getattr(request, "return_logprob", False) and not request.session_params:
        rules["logprob_start_len"] = whole(-1, len(input_ids))
    values.check(vars(request), rules)
    if not 0 <= min(input_ids) <= max(input_ids) < vocab_size:
        raise ValueError(f"input_ids must lie between 0 and {vocab_size - 1}.")
    _fit_prompt(manager, input_ids)
    if labels_of(config := manager.model_config.hf_config):  # transformers scores no padding
        while len(input_ids) > 1 and input_ids[-1] == config.pad_token_id:
            input_ids.pop()
    if _REFUSES_LONG_OUTPUT:
        _fit_output(manager, request, len(input_ids))


def _fit_prompt(manager: TokenizerManager, input_ids: list[int]) -> None:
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


def _fit_output(manager: TokenizerManager, request: Any, num_tokens: int) -> None:
    """Most outputs end long before their limit. One that outgrows the pool ends with `length`."""
    sampling = request.sampling_params
    if (asked := sampling.get("max_new_tokens")) is None:
        return
    room = manager.max_req_len - num_tokens
    context_tokens = getattr(manager, "context_len", manager.model_config.context_len)
    if room < asked <= context_tokens - num_tokens:  # for `context_len`, see reports.py
        fewest = sampling.get("min_new_tokens") or 0
        cut = {"max_new_tokens": room, "min_new_tokens": min(fewest, room)}
        if fewest <= asked:  # else sglang refuses it
            request.sampling_params = sampling | cut  # the prompts of a batch share theirs

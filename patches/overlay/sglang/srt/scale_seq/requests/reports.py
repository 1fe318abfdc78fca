"""What the server says of itself: n, and the longest request that it takes."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

from sglang.srt.scale_seq.compat.args import model_config
from sglang.srt.scale_seq.config import is_scale_seq, num_streams

if TYPE_CHECKING:
    from sglang.srt.managers.tokenizer_manager import TokenizerManager


def extend_handshake(receiver: Any, schedulers: Any) -> None:
    """`receiver` is the tokenizer manager or its router, or a method of either."""
    manager = getattr(receiver, "__self__", receiver)
    if not hasattr(manager, "server_args"):  # another model's Rust front end
        return
    config = model_config(manager.server_args).hf_config
    if is_scale_seq(config):
        handshake = schedulers.scheduler_infos[0]
        handshake["scale_seq_streams"] = num_streams(config)
        manager.max_req_input_len = handshake["max_req_input_len"]  # sglang sets it a step later


def report_longest_request(manager: TokenizerManager) -> None:
    """A prompt and output of this many tokens fit, and no longer prompt does.

    The routes read `model_config.context_len`. The checks read `manager.context_len`, which stays
    the true context length, so an output limit beyond the pool is still taken.
    """
    vars(manager).setdefault("context_len", manager.model_config.context_len)
    manager.model_config = copy.copy(manager.model_config)
    manager.model_config.context_len = manager.max_req_input_len - 1

"""What fits a card when the model has a sliding window, by the server's own division of memory."""

from __future__ import annotations

from typing import NamedTuple

from scale_seq.models import capacity
from scale_seq.models.capacity import Flags
from scale_seq.models.model_config import ModelConfig
from scale_seq.models.rules import checkpoint


class Pools(NamedTuple):
    """The bytes are on each card."""

    full_tokens: int
    window_tokens: int
    full_bytes: int  # of a token, in the layers without a window
    window_bytes: int
    most_held: int  # of the window pool's tokens, by a request that decodes

    def request_bytes(self, num_tokens: int) -> int:
        return num_tokens * self.full_bytes + min(num_tokens, self.most_held) * self.window_bytes

    def requests_at_once(self, num_tokens: int) -> int:
        in_window_pool = self.window_tokens // min(num_tokens, self.most_held)
        return min(self.full_tokens // num_tokens, in_window_pool)


def estimate_pools(config: ModelConfig, card_gib: float, flags: Flags) -> Pools | None:
    """None if the server would have one pool for all layers."""
    if config.window is None or flags.disable_hybrid_swa_memory:
        return None
    reach, page = config.window.reach(config.num_streams), capacity.page_tokens(config)
    if reach >= (flags.context_length or config.max_tokens):
        return None
    token_bytes = capacity.kv_bytes_per_token(config, flags)
    window_bytes = token_bytes // config.num_layers * len(config.window.layers)
    split = checkpoint.PoolSplit(
        token_bytes - window_bytes, window_bytes, reach, page, capacity.chunk(config, card_gib)
    )
    if flags.swa_full_tokens_ratio is not None:
        split = split._replace(ratio=flags.swa_full_tokens_ratio)
    sizes = split.fitting(capacity.estimate_pool_tokens(config, card_gib, flags) * token_bytes)
    return Pools(sizes[0], sizes[1], split.full_bytes, window_bytes, split.most_held)

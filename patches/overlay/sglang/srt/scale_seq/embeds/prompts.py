"""Sends `input_embeds` through the scheduler as tokens whose embeddings are overridden.

sglang's own path cannot share a batch with other prompts or the prefix cache with anything, and
starts a retracted request's output again. Overrides go by position, and have none of these limits.
"""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

import torch

from sglang.srt.managers.embed_types import PositionalEmbeds
from sglang.srt.scale_seq.config import is_scale_seq

if TYPE_CHECKING:
    from sglang.srt.managers.tokenizer_manager import TokenizerManager

_PLACEHOLDER_ID = 1  # as for other models
_KEY_PREFIX = "input_embeds:"
_LARGEST = 1e15  # the norms square each number, and sum the squares in float32


async def tokenize(
    proceed: Callable[..., Awaitable[Any]], manager: TokenizerManager, request: Any
) -> Any:
    config = manager.model_config
    if not is_scale_seq(config.hf_config) or request.input_embeds is None:
        return await proceed()
    as_tokens = copy.copy(request)
    as_tokens.input_embeds = None
    as_tokens.input_ids = [_PLACEHOLDER_ID] * len(request.input_embeds)
    tokenized = await proceed(obj=as_tokens)
    num_tokens = len(tokenized.input_ids)  # it may have been truncated
    embeds = _as_tensor(request.input_embeds[:num_tokens]).to(config.dtype)
    tokenized.positional_embed_overrides = PositionalEmbeds(embeds, list(range(num_tokens)))
    # The caches go by token ids. Under this key they hold only prompts with the same numbers.
    digest = hashlib.sha256(embeds.view(torch.uint8).numpy().data).hexdigest()
    tokenized.extra_key = f"{_KEY_PREFIX}{digest}{tokenized.extra_key or ''}"
    return tokenized


def check_key(manager: TokenizerManager, request: Any) -> None:
    """A prompt of placeholders under such a key would pass for the one with the numbers."""
    key = getattr(request, "extra_key", None)
    if is_scale_seq(manager.model_config.hf_config) and str(key).startswith(_KEY_PREFIX):
        raise ValueError(f"extra_key and cache_salt must not start with {_KEY_PREFIX}")


def allow_reuse(proceed: Callable[[], None], request: Any) -> None:
    """Lets the caches take the request for an ordinary one, which its key makes safe."""
    if not (request.extra_key or "").startswith(_KEY_PREFIX):
        return proceed()
    overrides, request.positional_embed_overrides = request.positional_embed_overrides, None
    request.skip_radix_cache_insert = False
    proceed()
    request.positional_embed_overrides = overrides


def _as_tensor(tokens: list[list[Any]]) -> torch.Tensor:
    rule = f"input_embeds must hold only numbers from {-_LARGEST:g} to {_LARGEST:g}."
    try:
        embeds = torch.tensor(tokens, dtype=torch.float32)
    except (TypeError, ValueError, OverflowError):
        raise ValueError(rule) from None
    if not embeds.abs().max() <= _LARGEST:  # NaN too
        raise ValueError(rule)
    return embeds

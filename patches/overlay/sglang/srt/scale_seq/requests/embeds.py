"""Sends `input_embeds` through the scheduler as tokens whose embeddings are overridden.

sglang's own path cannot share a batch with other prompts or the prefix cache with anything, and
starts a retracted request's output again. Overrides go by position, and have none of these limits.
"""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Awaitable, Callable
from numbers import Real
from typing import TYPE_CHECKING, Any

import torch

from sglang.srt.managers.embed_types import PositionalEmbeds

if TYPE_CHECKING:
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.managers.tokenizer_manager import TokenizerManager

_PLACEHOLDER_ID = 1  # as for other models
KEY_PREFIX = "input_embeds:"
_LARGEST = 1e15  # the norms square each number, and sum the squares in float32


def count_prompts(request: Any, config: ModelConfig) -> int:
    """0 for a single prompt, and else the size of the batch."""
    if not hasattr(request, "return_logprob"):
        raise ValueError("input_embeds is only for /generate; send text or input_ids.")
    if request.text is not None or request.input_ids is not None:
        raise ValueError("input_embeds is a whole prompt; send it without text and input_ids.")
    if request.session_params:
        raise ValueError("A session's history holds only tokens; send input_embeds without one.")
    given = request.input_embeds
    is_batch = _is_list(given) and _is_list(given[0]) and isinstance(given[0][0], list)
    for prompt in given if is_batch else [given]:
        if fault := _misfit(prompt, config.rows_per_token * config.hidden_size):
            raise ValueError(
                f"input_embeds {fault}; send [tokens, {config.rows_per_token * config.hidden_size}]"
                f", with a token's {config.rows_per_token} rows of {config.hidden_size} numbers "
                "side by side, the first stream's first."
            )
        prompt[0][0] = float(prompt[0][0])  # sglang takes anything else for a batch
    return len(given) if is_batch else 0


async def tokenize(
    proceed: Callable[..., Awaitable[Any]], manager: TokenizerManager, request: Any
) -> Any:
    config = manager.model_config
    if request.input_embeds is None:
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
    tokenized.extra_key = f"{KEY_PREFIX}{digest}{tokenized.extra_key or ''}"
    return tokenized


def allow_reuse(proceed: Callable[[], None], request: Any) -> None:
    """Lets the caches take the request for an ordinary one, which its key makes safe."""
    if not (request.extra_key or "").startswith(KEY_PREFIX):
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


def _misfit(prompt: Any, width: int) -> str | None:
    if not (_is_list(prompt) and all(isinstance(token, list) for token in prompt)):
        return "holds a prompt that is no list of tokens"
    if widths := {len(token) for token in prompt} - {width}:
        return f"has a width of {min(widths)}"
    return None if isinstance(prompt[0][0], Real) else "holds something other than numbers"


def _is_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value)

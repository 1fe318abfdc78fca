"""What `input_embeds` must look like on arrival. `ValueError` is HTTP 400."""

from __future__ import annotations

from numbers import Real
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sglang.srt.configs.model_config import ModelConfig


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


def _misfit(prompt: Any, width: int) -> str | None:
    if not (_is_list(prompt) and all(isinstance(token, list) for token in prompt)):
        return "holds a prompt that is no list of tokens"
    if widths := {len(token) for token in prompt} - {width}:
        return f"has a width of {min(widths)}"
    return None if isinstance(prompt[0][0], Real) else "holds something other than numbers"


def _is_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value)

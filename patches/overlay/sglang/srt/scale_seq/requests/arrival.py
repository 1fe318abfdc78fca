"""The one check of a request, or of a batch, as it arrives."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from sglang.srt.scale_seq.lora import requests as lora
from sglang.srt.scale_seq.requests import embeds, fields, sessions

if TYPE_CHECKING:
    from fastapi import Request

    from sglang.srt.managers.tokenizer_manager import TokenizerManager


def receive(
    proceed: Callable[[], lora.Answers],
    manager: TokenizerManager,
    request: Any,
    http: Request | None,
) -> lora.Answers:
    """This comes before sglang's own checks, which may suggest a flag that is refused."""
    fields.check_fields(manager, request, http)
    num_prompts, num_samples = fields.check_batch(manager, request)
    sessions.check_turn(manager, request, num_prompts * num_samples)
    embeds.check_key(request)
    lora.settle_names(manager, request, http)
    return lora.holding(proceed, manager, request) if manager.enable_lora else proceed()


def checks_batch_first(proceed: Callable[[], bool]) -> bool:
    """On this path sglang judges every prompt of a batch before it sends any."""
    return True

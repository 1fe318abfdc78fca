"""The settings of `/configure_logging`. A bad one changes none of the others."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Any

import msgspec

from sglang.srt.scale_seq.config import is_scale_seq
from sglang.srt.scale_seq.serving import values

if TYPE_CHECKING:
    from sglang.srt.managers.tokenizer_manager import TokenizerManager

_LOGGING: dict[str, values.Rule] = {
    "log_requests_level": values.whole(0, 3),
    "log_requests_format": ("text or json", lambda value: value in ("text", "json")),
    "log_level": (
        "a level of Python's logging, such as info",
        lambda value: isinstance(logging.getLevelName(value.upper()), int),
    ),
}


def check_logging(manager: TokenizerManager, message: Any) -> None:
    if is_scale_seq(manager.model_config.hf_config):
        values.check(msgspec.structs.asdict(message), _LOGGING)

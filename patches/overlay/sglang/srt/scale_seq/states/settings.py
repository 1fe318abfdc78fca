"""Where a server saves states, of which layers, and for which requests."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sglang.srt.scale_seq import switches
from sglang.srt.scale_seq.errors import Refused
from sglang.srt.scale_seq.states.taps import usual_layers
from sglang.srt.scale_seq.values import listed

if TYPE_CHECKING:
    from sglang.srt.configs.model_config import ModelConfig

FOLDER, LAYERS = switches.STATES, "SGLANG_SCALE_SEQ_STATE_LAYERS"
FIELD = "save_states"  # of a request's `custom_params`
_FILE_NAME = re.compile(r"[\w-]{1,128}", re.ASCII)


def layers(config: ModelConfig) -> list[int]:
    """Empty if no states are saved."""
    if not switches.states_folder():
        return []
    depth, words = config.num_hidden_layers, os.environ.get(LAYERS, "").replace(",", " ").split()
    words = words or [str(index) for index in (*usual_layers(depth), depth)]
    if not all(word.isdecimal() and int(word) <= depth for word in words):
        raise Refused(
            f"there are no layers {','.join(words)}; set {LAYERS} to numbers from 0 to {depth}."
        )
    return list(map(int, words))


def check_before_start(config: ModelConfig) -> None:
    folder = switches.states_folder()
    if layers(config) and not (Path(folder).is_dir() and os.access(folder, os.W_OK)):
        raise Refused(f"{FOLDER} is {folder!r}; set it to a folder that the server can write to.")


def is_asked(custom_params: Any) -> bool:
    return bool(custom_params and custom_params.get(FIELD))


def check_request(request: Any) -> None:
    """Raises `ValueError`."""
    if not any(
        is_asked(each.get("custom_params")) for each in listed(request.sampling_params or {})
    ):
        return
    if not switches.states_folder():
        raise ValueError(f"This server does not {FIELD}; launch it with {FOLDER} set to a folder.")
    if not all(_FILE_NAME.fullmatch(str(rid)) for rid in listed(request.rid or [])):
        raise ValueError(
            f"With {FIELD}, rid names a file; leave it out, or use up to 128 of A-Z a-z 0-9 - _."
        )

"""A server's arguments and its card, as the rules take them."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from sglang.srt.scale_seq import switches
from sglang.srt.scale_seq.rules.cards import Card
from sglang.srt.scale_seq.rules.features import Launch
from sglang.srt.utils import is_cpu

if TYPE_CHECKING:
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.server_args import ServerArgs


def launch_of(args: ServerArgs, model_config: ModelConfig) -> Launch:
    return Launch(
        args,
        on_gpu=args.device != "cpu" if args.device else not is_cpu(),
        is_quantised=bool(model_config.hf_config.stored_quantization),
        has_window=model_config.row_window is not None,
        saves_states=bool(switches.states_folder()),
    )


def card_of(args: ServerArgs) -> Card | None:
    """The first that the server will use. None on the CPU."""
    if args.device != "cuda":
        return None
    return Card(torch.cuda.get_device_capability(args.base_gpu_id))

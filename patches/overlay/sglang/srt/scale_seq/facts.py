"""A server's arguments and its card, as the rules take them."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from sglang.srt.scale_seq import switches
from sglang.srt.scale_seq.rules import kv
from sglang.srt.scale_seq.rules.cards import Card
from sglang.srt.scale_seq.rules.features import Launch
from sglang.srt.utils import is_cpu

if TYPE_CHECKING:
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.server_args import ServerArgs

INT4_POOL = torch.uint8  # the `kv_cache_dtype` of a runner with 4-bit KV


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


def slot_bytes(model_config: ModelConfig, tp_size: int, pool_dtype: torch.dtype) -> int:
    """A token's K, or its V, in one layer and on one rank."""
    num_vectors = model_config.rows_per_token * model_config.get_num_kv_heads(tp_size)
    bits = 4 if pool_dtype == INT4_POOL else 8 * pool_dtype.itemsize
    return kv.slot_bytes(bits, num_vectors, model_config.head_dim)

"""What a launch must know about a model's window."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Any

from sglang.srt.scale_seq.compat.release import RELEASE
from sglang.srt.scale_seq.compat.releases import within
from sglang.srt.scale_seq.errors import Refused

if TYPE_CHECKING:
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.server_args import ServerArgs

logger = logging.getLogger(__name__)


def settings(args: ServerArgs, model_config: ModelConfig) -> dict[str, Any]:
    """The fields of `args` to change. Some features know only one pool, for all layers."""
    if not model_config.is_hybrid_swa:
        return {}
    in_use = {
        f"on sglang {RELEASE}, unlike 0.5.17 and 1.0.1": within(">=0.5.18,<1.0.1"),
        "with --speculative-algorithm": args.speculative_algorithm,
        "with --enable-hierarchical-cache": args.enable_hierarchical_cache,
        "with --disaggregation-mode": args.disaggregation_mode != "null",
        "with --pp-size": args.pp_size > 1,
    }
    if (cause := next((name for name, is_used in in_use.items() if is_used), None)) is None:
        return {}
    logger.warning("Hidden Decoding: KV that has left the window is not freed %s.", cause)
    return {"disable_hybrid_swa_memory": True}


def check_backend(args: ServerArgs, model_config: ModelConfig) -> None:
    if model_config.row_window and args.attention_backend == "flashinfer":
        raise Refused(
            "a sliding window is not supported on flashinfer; "
            "use --attention-backend fa3 or triton."
        )

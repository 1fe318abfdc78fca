"""Which servers share their memory with a trainer: the one rule for the flag and the routes."""

from __future__ import annotations

import logging
import os
from typing import TYPE_CHECKING, Any

from sglang.srt.scale_seq.compat.release import RELEASE
from sglang.srt.scale_seq.compat.releases import within
from sglang.srt.scale_seq.errors import Refused
from sglang.srt.utils import is_cpu

if TYPE_CHECKING:
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.server_args import ServerArgs

logger = logging.getLogger(__name__)

_DEVICES = ("cpu", "cuda")


def objection(args: ServerArgs, model_config: ModelConfig) -> str | None:
    """Why this server takes no release, weights check or checkpoint engine, to end a sentence."""
    if not (within("<0.5.18") or within(">=1.0.1")):
        return f"is not supported on sglang {RELEASE}; use 0.5.17 or 1.0.1."
    device = args.device or ("cpu" if is_cpu() else "cuda")
    if device not in _DEVICES:
        return f"is not supported on {device}; stop the server to free its memory."
    in_use = {
        "--pp-size": args.pp_size > 1,
        "--dp-size": args.dp_size > 1,
        "--disaggregation-mode": args.disaggregation_mode != "null",
        "--enable-hierarchical-cache": args.enable_hierarchical_cache,
        "--speculative-algorithm": args.speculative_algorithm,
        "quantized weights": model_config.quantization,
    }
    feature = next((name for name, is_used in in_use.items() if is_used), None)
    return feature and f"is not supported with {feature}; launch without one of the two."


def check_flags(args: ServerArgs, model_config: ModelConfig) -> None:
    if args.enable_memory_saver and (reason := objection(args, model_config)):
        raise Refused(f"--enable-memory-saver {reason}")


def settings(args: ServerArgs) -> dict[str, Any]:
    """0.5.17 stops at a prefill graph that may be released, and slime always asks for that."""
    asked = os.environ.get("SGLANG_MEMORY_SAVER_CUDA_GRAPH", "").lower()
    if not (args.enable_memory_saver and asked in ("1", "true", "yes", "y")):
        return {}
    logger.warning("Hidden Decoding: no prefill graphs, as SGLANG_MEMORY_SAVER_CUDA_GRAPH is set.")
    return {"cuda_graph_backend_prefill": "disabled"}

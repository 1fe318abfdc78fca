"""What a quantised checkpoint asks of the launch."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

from sglang.srt.scale_seq import checkpoint
from sglang.srt.scale_seq.compat.release import RELEASE
from sglang.srt.scale_seq.config import stopping_the_start
from sglang.srt.scale_seq.errors import Refused

if TYPE_CHECKING:
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.server_args import ServerArgs

logger = logging.getLogger(__name__)


def check_flags(args: ServerArgs, model_config: ModelConfig) -> None:
    config = model_config.hf_config
    with stopping_the_start():
        checkpoint.check_launch(config, args.quantization, RELEASE)
    if args.enable_deterministic_inference and checkpoint.quantisation_of(config):
        raise Refused(
            "--enable-deterministic-inference is not supported with a quantised checkpoint; "
            "launch without it, or serve the plain one."
        )


def settings(args: ServerArgs, model_config: ModelConfig, runs_e4m3: bool) -> dict[str, str]:
    """KV scales ask for the pool that they were calibrated for."""
    quantisation = checkpoint.quantisation_of(model_config.hf_config)
    if not (quantisation and quantisation.has_kv_scales and args.kv_cache_dtype == "auto"):
        return {}
    if runs_e4m3 and args.attention_backend != "flashinfer" and args.disaggregation_mode == "null":
        return {"kv_cache_dtype": "fp8_e4m3"}
    logger.warning(
        "Hidden Decoding: this launch cannot have fp8_e4m3 KV, so K and V stay unquantised and "
        "need none of the checkpoint's KV scales."
    )
    return {}

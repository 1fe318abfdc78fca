"""The steps that `ServerArgs` takes for a Hidden Decoding model, and skips for any other."""

from __future__ import annotations

import logging
import os
from typing import TYPE_CHECKING, Any

import torch

from sglang.srt.scale_seq.compat import args as compat_args
from sglang.srt.scale_seq.config import labels_of
from sglang.srt.scale_seq.disaggregation import flags as disaggregation
from sglang.srt.scale_seq.errors import Refused
from sglang.srt.scale_seq.facts import card_of, launch_of
from sglang.srt.scale_seq.launch import adjustments, budgets, refusals
from sglang.srt.scale_seq.lora import flags as lora
from sglang.srt.scale_seq.model import files
from sglang.srt.scale_seq.rules import checkpoint, features, kv
from sglang.srt.scale_seq.speculation import flags as speculation
from sglang.srt.scale_seq.states import settings as states
from sglang.srt.scale_seq.switches import is_true

if TYPE_CHECKING:
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.server_args import ServerArgs

logger = logging.getLogger(__name__)


def prepare(server_args: ServerArgs) -> None:
    """Before sglang fills in its own defaults."""
    model_config = compat_args.model_config(server_args)
    if not model_config.is_scale_seq:
        if compat_args.view(server_args).kv_cache_dtype == kv.INT4:
            raise Refused("--kv-cache-dtype int4 is only for these models; use fp8_e4m3 or auto.")
        return
    given = compat_args.given_fields(server_args)
    if labels_of(model_config.hf_config):
        compat_args.change(server_args, {"is_embedding": True})
    adjustments.adjust(server_args, model_config)
    args = compat_args.view(server_args)
    refusals.stop_for(_refusals(args, given, model_config))
    memory_mb = compat_args.get_device_memory_capacity(args.device)
    changes = budgets.settings(args, model_config.rows_per_token, memory_mb)
    changes |= _pools(args, model_config) | _graphs(args)
    changes |= speculation.settings(args) | disaggregation.settings(args)
    compat_args.change(server_args, changes)
    if args.device == "cpu" and not torch.cuda.is_available():
        _choose_cpu_engine()


def activation_rows(server_args: ServerArgs, num_tokens: int) -> int:
    """The size of the activation reserve, for which sglang would take `num_tokens`."""
    model_config = compat_args.model_config(server_args)
    if not model_config.is_scale_seq:
        return num_tokens
    return budgets.activation_rows(compat_args.view(server_args), model_config.rows_per_token)


def confirm(server_args: ServerArgs) -> None:
    """After sglang has resolved every flag."""
    model_config = compat_args.model_config(server_args)
    if model_config.is_scale_seq:
        refusals.stop_for(refusals.of_resolved(compat_args.view(server_args), model_config))


def _refusals(args: ServerArgs, given: list[str], model_config: ModelConfig) -> refusals.Reasons:
    yield from refusals.of_unclassed(given)
    yield from refusals.caught(checkpoint.check_launch, model_config.hf_config, args.quantization)
    yield from refusals.of_flags(args, model_config)
    yield from speculation.refusals(args, given)
    yield from refusals.caught(speculation.check_draft, args, model_config)
    yield from refusals.caught(states.check_before_start, model_config)
    yield from refusals.caught(files.check_before_start, args, model_config)
    if features.LORA.is_on(launch_of(args, model_config)):
        yield from refusals.caught(lora.check_before_start, args, model_config)


def _choose_cpu_engine() -> None:
    """For the workers, which would call CUDA for a grammar's mask or a page's slots."""
    for name in ("SGLANG_USE_CPU_ENGINE", "TRITON_INTERPRET"):
        os.environ[name] = os.environ.get(name) or "1"


def _pools(args: ServerArgs, model_config: ModelConfig) -> dict[str, Any]:
    launch, changes = launch_of(args, model_config), dict[str, Any]()
    obstacle = next(features.WINDOW_POOL.obstacles(launch), None)
    if model_config.is_hybrid_swa and obstacle:
        logger.warning("Hidden Decoding: %s %s", features.WINDOW_POOL.name, obstacle)
        changes["disable_hybrid_swa_memory"] = True
    quantisation = checkpoint.quantisation_of(model_config.hf_config)
    if quantisation and quantisation.has_kv_scales and args.kv_cache_dtype == "auto":
        if checkpoint.uses_kv_scales(launch, card_of(args)):
            changes["kv_cache_dtype"] = "fp8_e4m3"
        else:
            logger.warning("Hidden Decoding: %s.", checkpoint.UNUSED_KV_SCALES)
    return changes


def _graphs(args: ServerArgs) -> dict[str, Any]:
    """0.5.17 stops at a prefill graph that may be released, and slime always asks for that."""
    if not (args.enable_memory_saver and is_true("SGLANG_MEMORY_SAVER_CUDA_GRAPH")):
        return {}
    logger.warning("Hidden Decoding: no prefill graphs, as SGLANG_MEMORY_SAVER_CUDA_GRAPH is set.")
    return {"cuda_graph_backend_prefill": "disabled"}

"""The part of `doctor` that is about one model: its files, what fits, and how to launch it."""

from __future__ import annotations

import os
import shlex
from contextlib import suppress
from pathlib import Path

from scale_seq.errors import ToolError
from scale_seq.models import capacity
from scale_seq.models.capacity import GIB, Config, Estimate, Flags, Host, Pools
from scale_seq.models.checks import NUMPY, count_tensors, has_copied_tables, read_config, reporting
from scale_seq.models.diagnosis import FAIL, OK, WARN, Diagnosis
from scale_seq.models.quantised import check_quantised
from scale_seq.models.rules import cards, checkpoint, features, kv

_LONGER_CONTEXT = "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN"
_CPU_LAUNCH = (
    "SGLANG_USE_CPU_ENGINE=1 python -m sglang.launch_server --model-path {model} --device cpu "
    "--attention-backend torch_native --dtype float32 --max-total-tokens 4096 {flags}"
)
_GPU_LAUNCH = "python -m sglang.launch_server --model-path {model} {flags}"


def check_model(diagnosis: Diagnosis, model: str, flags: Flags, host: Host) -> None:
    """`model` is a folder, a config file or a Hub name."""
    file, launched = locate(model)
    with reporting(), checkpoint.naming(launched):
        config = read_config(file.parent, file.name)
    context_tokens = flags.context_length or config.context_tokens
    diagnosis.model = {"streams": config.num_streams, "context_tokens": context_tokens}
    is_servable = False
    with diagnosis.checking("model"):
        is_servable = _check_files(diagnosis, file, config, on_hub=not Path(launched).is_dir())
    if config.window:
        diagnosis.model["window"] = config.window._asdict()
        diagnosis.add(OK, "model", str(config.window))
    fits = _check_flags(diagnosis, config, flags, host)
    flags = check_quantised(diagnosis, config, flags, host)
    if host.card_gib is None:
        diagnosis.add(WARN, "capacity", "no GPU to size for; name one with --gpu-memory GIB")
    else:
        fits &= _check_capacity(diagnosis, Estimate(config, host, flags))
    if is_servable and fits:
        launch = _GPU_LAUNCH if host.card_gib else _CPU_LAUNCH
        diagnosis.launch_command = launch.format(model=shlex.quote(launched), flags=flags).rstrip()


def locate(model: str) -> tuple[Path, str]:
    """The config file, and the server's --model-path."""
    path = Path(os.path.expanduser(model))
    if path.is_dir():
        return path / checkpoint.CONFIG_FILE, os.path.expanduser(model)
    if path.is_file():
        if path.suffix != ".json":
            raise ToolError(f"{path} is no config file. Name the folder, or its config.json.")
        return path, str(path.parent)
    from scale_seq.models.download import find_config  # Slow to import.

    return find_config(model), model


@reporting()
def _check_files(diagnosis: Diagnosis, file: Path, config: Config, on_hub: bool) -> bool:
    """Whether the server can start on the config's folder. From the Hub, it fetches what lacks."""
    folder, files = file.parent, None
    not_here_yet = checkpoint.MissingFile if on_hub else checkpoint.NoWeights
    if file.name == checkpoint.CONFIG_FILE:
        with suppress(not_here_yet):
            files = checkpoint.check_weights(folder, config, NUMPY)
    summary = f"n={config.num_streams}, {{}}a context of {config.context_tokens:,} tokens"
    if files is None:
        diagnosis.add(OK, "model", summary.format(""))
        diagnosis.add(WARN, "model", f"only {file.name} was checked: it has no weights here yet")
        return on_hub
    diagnosis.add(OK, "model", summary.format(f"{count_tensors(files)} tensors, "))
    is_scaled = config.scale_seq_position_scale > 1 or "factor" in config.rope_parameters
    if not is_scaled and has_copied_tables(files, config):
        diagnosis.add(
            WARN,
            "model",
            "embedding tables are copies of each other while RoPE is unscaled, so tokens stand "
            "further apart than in training. `scale-seq expand` scales RoPE to match.",
        )
    with suppress(not_here_yet):
        checkpoint.check_tokenizer(folder)
    return True


@reporting()
def _check_flags(diagnosis: Diagnosis, config: Config, flags: Flags, host: Host) -> bool:
    """False if the server would refuse them. A fault that leaves nothing to size is raised."""
    capacity.check_split(config, flags.tp_size)
    if host.card_gib is not None and config.head_dim not in cards.HEAD_SIZES:
        raise ToolError(
            f"head_dim is {config.head_dim}, and the GPU backends take "
            f"{' or '.join(map(str, sorted(cards.HEAD_SIZES)))}. Serve it with --device cpu."
        )
    checkpoint.check_launch(config, flags.quantization)
    if flags.kv_cache_dtype == kv.INT4 and (problem := kv.int4_refusal(config.head_dim)):
        raise ToolError(problem)
    refusals = features.refusals(host.launch(config, flags))
    for refusal in refusals:
        hint = " To size it for a GPU, give --gpu-memory GIB." * ("on cpu" in refusal)
        diagnosis.add(FAIL, "model", refusal + hint)
    is_allowed = os.environ.get(_LONGER_CONTEXT, "").lower() in ("1", "true", "yes", "y")
    if (flags.context_length or 0) > config.context_tokens and not is_allowed:
        diagnosis.add(
            FAIL,
            "model",
            f"--context-length {flags.context_length} is above the config's "
            f"{config.context_tokens}. Ask for less, or scale RoPE and set {_LONGER_CONTEXT}=1.",
        )
        return False
    return not refusals


def _check_capacity(diagnosis: Diagnosis, estimate: Estimate) -> bool:
    config, flags, card_gib = estimate.config, estimate.flags, estimate.card_gib
    num_tokens, context_tokens = estimate.pool_tokens, flags.context_length or config.context_tokens
    num_contexts = num_tokens // context_tokens
    if pools := estimate.window_pools:
        num_tokens, num_contexts = pools.full_tokens, pools.requests_at_once(context_tokens)
    kv_bytes, weight_bytes = estimate.token_bytes, estimate.weight_bytes
    table_bytes = capacity.host_table_bytes(config)
    diagnosis.capacity = {
        "pool_tokens": num_tokens,
        "longest_request_tokens": min(num_tokens, context_tokens),
        "full_contexts": num_contexts,
        "kv_bytes_per_token": kv_bytes,
        "weight_bytes": weight_bytes,
        "host_table_bytes": table_bytes,
        "gpu_memory_gib": card_gib,
        "tp_size": flags.tp_size,
        "mem_fraction_static": estimate.static_fraction,
    }
    weights = f"{weight_bytes / GIB:.1f} GiB of weights"
    card = f"{card_gib:.1f} GiB" + (f" on each of {flags.tp_size} cards" * (flags.tp_size > 1))
    if not num_tokens:
        at_load = flags.quantization and not config.stored_quantization
        is_late = at_load and not estimate.can_load
        fault = "the weights, which load in bfloat16," if is_late else weights
        way_out = "Use a larger card, or raise --tp-size."
        diagnosis.add(FAIL, "capacity", f"{fault} leave no KV pool in {card}. {way_out}")
        return False
    cost = f"at {kv_bytes:,} KV bytes a token"
    if pools:
        cost = f"{pools.window_tokens:,} of them in a window,"
    diagnosis.add(
        OK,
        "capacity",
        f"an estimated {num_tokens:,} tokens fit in {card}, {cost} "
        f"beside {weights}; the tables take {table_bytes / GIB:.1f} GiB of host memory",
    )
    if pools:
        diagnosis.capacity["window_pool_tokens"] = pools.window_tokens
        diagnosis.capacity["kv_bytes_per_token_past_window"] = pools.full_bytes
        diagnosis.add(OK, "capacity", _describe_saving(pools, min(num_tokens, context_tokens)))
    if num_tokens < context_tokens:
        diagnosis.add(WARN, "capacity", "the pool, not the context, will limit a request's length")
    elif flags.context_length:
        diagnosis.add(
            OK,
            "capacity",
            f"requests of {context_tokens:,} tokens that fit at once: {num_contexts:,}",
        )
    return True


def _describe_saving(pools: Pools, num_tokens: int) -> str:
    unfreed = num_tokens * (pools.full_bytes + pools.window_bytes)
    return (
        f"a request of {num_tokens:,} tokens holds {pools.request_bytes(num_tokens) / GIB:.2f} GiB "
        f"of KV, where without the window it would hold {unfreed / GIB:.2f}"
    )

"""Runs the checkpoint's rules on a folder: before the start, and before each load."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from safetensors import safe_open

from sglang.srt.scale_seq.config import is_scale_seq, stopping_the_start
from sglang.srt.scale_seq.folders import resolved
from sglang.srt.scale_seq.rules import checkpoint

if TYPE_CHECKING:
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.server_args import ServerArgs

TORCH = checkpoint.Arrays("pt", torch.Tensor.bfloat16)


def check_before_start(args: ServerArgs, model_config: ModelConfig) -> None:
    """Spares a bad folder the start of the workers. One without weights is left to the loader."""
    folder, tokenizer = Path(args.model_path), Path(args.tokenizer_path or args.model_path)
    if args.load_format == "dummy" or not folder.is_dir():
        return
    with stopping_the_start(), suppress(checkpoint.NoWeights):
        checkpoint.check_weights(folder, model_config.hf_config, TORCH)
        if tokenizer.is_dir() and not args.skip_tokenizer_init:
            checkpoint.check_tokenizer(tokenizer)


def choose_files(model_config: ModelConfig, folder: str, found: list[str]) -> list[str]:
    """The files to load, where sglang `found` these. Raises unless they hold the served model."""
    config = model_config.hf_config
    if not is_scale_seq(config):
        if config.model_type == "qwen3":
            _refuse_extra_tables(found)
        return found
    folder = resolved(folder)
    if (file := Path(folder, config.file_name)).is_file():  # an update may bring tensors alone
        stored = checkpoint.read_config_file(file)
        new = checkpoint.with_overrides(stored, model_config.model_override_args)
        checkpoint.check_same_settings(config.to_dict(), new)
    chosen = checkpoint.check_weights(Path(folder), config, TORCH)
    places = {Path(file).name: place for place, file in enumerate(found)}  # ranks may take turns
    return [str(file) for file in sorted(chosen, key=lambda f: places.get(f.name, len(found)))]


def pass_stale_index(proceed: Callable[[], list[str]], found: list[str]) -> list[str]:
    """`choose_files` then judges the folder."""
    try:
        return proceed()
    except RuntimeError:
        if single := [file for file in found if Path(file).name == checkpoint.SINGLE_FILE]:
            return single
        raise


def _refuse_extra_tables(files: list[str]) -> None:
    """Stock Qwen3 skips tensors that it does not know, and would answer from one stream."""
    for file in files:
        if file.endswith(".safetensors"):
            with safe_open(file, framework="pt") as reader:
                names = reader.keys()
        else:
            names = torch.load(file, map_location="meta", weights_only=True)
        for name in names:
            if checkpoint.EXTRA_TABLES in name:
                raise checkpoint.BadCheckpoint(
                    f"{name} belongs to a Hidden Decoding model, but config.json describes a plain "
                    f'Qwen3; set "architectures" to ["{checkpoint.ARCHITECTURE}"] and add '
                    "scale_seq_times"
                )

"""The demo model: a small Llama chat model, rewritten as a Qwen3 and then expanded."""

from __future__ import annotations

import json
import math
import shutil
import sys
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file

from scale_seq.errors import ToolError
from scale_seq.models.atomic_folder import is_vacant, workspace
from scale_seq.models.download import fetch
from scale_seq.models.expand import write_expanded
from scale_seq.models.rules import checkpoint
from scale_seq.models.source import open_source

_CONFIG, _WHOLE = checkpoint.CONFIG_FILE, checkpoint.SINGLE_FILE
SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
_REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"
_COPIED_FILES = (
    "generation_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
)
_COPIED_SETTINGS = (
    "bos_token_id",
    "eos_token_id",
    "hidden_act",
    "hidden_size",
    "intermediate_size",
    "max_position_embeddings",
    "num_attention_heads",
    "num_hidden_layers",
    "num_key_value_heads",
    "pad_token_id",
    "rms_norm_eps",
    "rope_theta",
    "tie_word_embeddings",
    "vocab_size",
)

# Qwen3 normalises queries and keys, and Llama does not. Shrunk this far, they are lost beside the
# norm's epsilon, so the norm only multiplies by a constant, which its weight undoes.
_SHRINK = 2.0**-20


def build_demo_model(folder: Path, streams: int) -> None:
    """Make `folder` the demo model, all at once or not at all. Does nothing if it already is."""
    if streams < 1:
        raise ToolError(f"A model cannot have {streams} streams. Ask for 1 or more.")
    folder = folder.resolve()
    if not _is_built(folder, streams):
        llama = _download()
        with workspace(folder) as work:
            if not _is_built(folder, streams):  # by another process, meanwhile
                _say(f"Converting it to {streams} streams")
                _convert(llama, work / "qwen3")
                (work / "demo").mkdir()
                write_expanded(open_source(str(work / "qwen3")), work / "demo", streams)
                (work / "demo").rename(folder)
    _say(f"{folder} holds the demo model, with {streams} streams.")


def _is_built(folder: Path, streams: int) -> bool:
    """False if there is room to build. Raises if the folder holds anything else."""
    if is_vacant(folder):
        return False
    try:
        config = json.loads((folder / _CONFIG).read_text())
        is_demo, found_streams = config["converted_from"] == SOURCE, config["scale_seq_times"] + 1
    except (OSError, ValueError, KeyError, TypeError):
        is_demo = False
    weights = checkpoint.INDEX_FILE if (folder / checkpoint.INDEX_FILE).exists() else _WHOLE
    if not is_demo:
        found = "something other than the demo model"
    elif found_streams != streams:
        found = f"the demo model with {found_streams} streams, not {streams}"
    elif not all((folder / name).is_file() for name in (weights, *_COPIED_FILES)):
        found = "a demo model that has lost files"
    else:
        return True
    raise ToolError(f"{folder} holds {found}. Remove it, or name a new or empty folder.")


def _download() -> Path:
    _say(f"Fetching {SOURCE} (270 MB)")
    names = [_CONFIG, _WHOLE, *_COPIED_FILES]
    source = fetch(SOURCE, names, _REVISION)
    if missing := [name for name in names if not (source / name).is_file()]:
        raise ToolError(
            f"Could not download {', '.join(missing)} of {SOURCE}. "
            "Check the connection to Hugging Face, and try again."
        )
    return source


def _convert(source: Path, destination: Path) -> None:
    config = _convert_config(json.loads((source / _CONFIG).read_text()))
    weights = _convert_weights(load_file(source / _WHOLE), config)
    destination.mkdir()
    (destination / _CONFIG).write_text(json.dumps(config, indent=2) + "\n")
    save_file(weights, destination / _WHOLE, metadata={"format": "pt"})
    for name in _COPIED_FILES:
        shutil.copyfile(source / name, destination / name)


def _convert_config(llama: dict[str, Any]) -> dict[str, Any]:
    return {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "converted_from": SOURCE,
        "head_dim": llama["hidden_size"] // llama["num_attention_heads"],
        "torch_dtype": "bfloat16",  # float16 cannot hold the shrunken projections
        **{name: llama[name] for name in _COPIED_SETTINGS},
    }


def _convert_weights(
    llama: dict[str, NDArray[Any]], config: dict[str, Any]
) -> dict[str, NDArray[Any]]:
    weights = dict(llama)
    norm = np.full(config["head_dim"], math.sqrt(config["rms_norm_eps"]) / _SHRINK)
    for layer in range(config["num_hidden_layers"]):
        for side in "qk":
            prefix = f"model.layers.{layer}.self_attn.{side}"
            weights[f"{prefix}_proj.weight"] = llama[f"{prefix}_proj.weight"] * np.float32(_SHRINK)
            weights[f"{prefix}_norm.weight"] = norm
    return {name: array.astype(ml_dtypes.bfloat16, copy=False) for name, array in weights.items()}


def _say(message: str) -> None:
    print(message, file=sys.stderr)

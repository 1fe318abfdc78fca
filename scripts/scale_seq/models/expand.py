"""Give a Qwen3 or a Hidden Decoding checkpoint more streams."""

from __future__ import annotations

import json
import shutil
import sys
from pathlib import Path
from typing import Any

from scale_seq.errors import ToolError
from scale_seq.models.draft import is_vacant, workspace
from scale_seq.models.model_config import check_fields
from scale_seq.models.shards import Origins, write_shards
from scale_seq.models.source import ARCHITECTURE, CONFIG, Source, open_source, table_name

_MODEL_CODE = Path(__file__).with_name("modeling_qwen3_scale_seq.py")
_AUTO_CLASSES = {
    "AutoConfig": "Qwen3ScaleSeqConfig",
    "AutoModel": "Qwen3ScaleSeqModel",
    "AutoModelForCausalLM": ARCHITECTURE,
}
# Not the model card or a trainer's state, which describe the source.
_KEPT_FILES = (
    "LICENSE*",
    "NOTICE*",
    "added_tokens.json",
    "additional_chat_templates/*",
    "chat_template.*",
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokeniz*",
    "vocab.*",
    "*.tiktoken",
)


def expand(model: str, folder: Path, num_streams: int) -> None:
    """Make `folder`, all at once or not at all. `model` is a folder or a Hub name."""
    folder = folder.resolve()
    _require_vacant(folder)
    source = open_source(model, _KEPT_FILES)
    if num_streams < source.num_streams:
        raise ToolError(
            f"{model} has {source.num_streams} streams, and {num_streams} would drop trained "
            f"tables. Ask for {source.num_streams} or more."
        )
    with workspace(folder) as work:
        _require_vacant(folder)  # Another process may have made it meanwhile.
        write_expanded(source, work, num_streams)
        work.rename(folder)


def write_expanded(source: Source, folder: Path, num_streams: int) -> None:
    """Fill the empty `folder`."""
    (folder / CONFIG).write_text(json.dumps(_config(source, num_streams), indent=2) + "\n")
    shutil.copyfile(_MODEL_CODE, folder / _MODEL_CODE.name)
    for pattern in _KEPT_FILES:
        for file in filter(Path.is_file, source.folder.glob(pattern)):
            copy = folder / file.relative_to(source.folder)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, copy)
    if not any(folder.glob("tokenizer*")):
        _warn(
            f"{source.folder} has no tokenizer. Save one into the new folder before you serve it."
        )
    write_shards(source, _origins(source, num_streams), folder)


def _require_vacant(folder: Path) -> None:
    if not is_vacant(folder):
        raise ToolError(f"{folder} exists, and is left as it is. Name a new or empty folder.")


def _origins(source: Source, num_streams: int) -> Origins:
    """Tables A, B become A, A, B, B: a row then sees what it saw before, only twice."""
    tables = {
        table_name(stream): table_name(((stream + 1) * source.num_streams - 1) // num_streams)
        for stream in range(num_streams)
    }
    return {name: name for name in source.tensors if name not in tables} | tables


def _config(source: Source, num_streams: int) -> dict[str, Any]:
    config = source.config | {
        "architectures": [ARCHITECTURE],
        "model_type": "qwen3_scale_seq",
        "auto_map": {auto: f"{_MODEL_CODE.stem}.{ours}" for auto, ours in _AUTO_CLASSES.items()},
        "scale_seq_times": num_streams - 1,
    }
    if num_streams == source.num_streams:
        return config
    if window := check_fields(source.config).window:  # it counts rows, and spans the same tokens
        config["sliding_window"] = -(-window.rows * num_streams // source.num_streams)
    # Rows advance n positions a token. This keeps tokens as far apart as they were in training.
    factor, context_tokens = _linear_rope(source)
    factor *= num_streams / source.num_streams
    for spelling in ("rope_parameters", "original_max_position_embeddings"):
        config.pop(spelling, None)
    return config | {
        "rope_theta": source.rope["rope_theta"],
        "rope_scaling": {"rope_type": "linear", "factor": factor},
        # sglang multiplies this by that factor, and the model reads no more tokens than before.
        "max_position_embeddings": max(1, int(context_tokens / factor)),
    }


def _linear_rope(source: Source) -> tuple[float, float]:
    """The source's linear factor, and the tokens that it reads with it."""
    rope, max_positions = source.rope, source.config.get("max_position_embeddings", 32_768)
    if rope["rope_type"] == "default":
        return 1.0, max_positions
    if rope["rope_type"] == "linear":
        is_multiplied = "original_max_position_embeddings" not in rope  # by sglang
        return rope["factor"], max_positions * (rope["factor"] if is_multiplied else 1)
    native_tokens = rope.get("original_max_position_embeddings", max_positions)
    _warn(
        "YaRN never slows RoPE's fastest frequencies, which more streams need. The new model has "
        f"linear RoPE instead, and the context that the source had before YaRN: {native_tokens} "
        "tokens."
    )
    return 1.0, native_tokens


def _warn(message: str) -> None:
    print(f"Warning: {message}", file=sys.stderr)

"""Give a Qwen3 or a Hidden Decoding checkpoint more streams."""

from __future__ import annotations

import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

from scale_seq.errors import ToolError
from scale_seq.models.atomic_folder import is_vacant, workspace
from scale_seq.models.rules import checkpoint
from scale_seq.models.shards import Origins, write_shards
from scale_seq.models.source import Fields, Source, open_source

_MODEL_CODE = Path(__file__).with_name("modeling_qwen3_scale_seq.py")
_AUTO_CLASSES = {
    "AutoConfig": "Qwen3ScaleSeqConfig",
    "AutoModel": "Qwen3ScaleSeqModel",
    "AutoModelForCausalLM": checkpoint.ARCHITECTURE,
    "AutoModelForSequenceClassification": checkpoint.CLASSIFIER,
    "AutoModelForTokenClassification": "Qwen3ScaleSeqForTokenClassification",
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


def expand(model: str, folder: Path, num_streams: int, old_scale: float | None = None) -> None:
    """Make `folder`, all at once or not at all. `model` is a folder or a Hub name.

    `old_scale` is the source's position scale, where an edit of its config has lost that.
    """

    def adapt(fields: Fields) -> Fields:
        if found := fields.get("quantization_config"):
            method = found.get("quant_method") if isinstance(found, dict) else found
            raise ToolError(f"{model} is quantised ({method}). Name the model that it came from.")
        converted = checkpoint.position_scale.converted(fields, old_scale)
        if old_scale and converted == fields:
            raise ToolError(f"{model} has not lost its scale. Leave out --position-scale.")
        return converted

    folder = folder.resolve()
    _require_vacant(folder)
    source = open_source(model, _KEPT_FILES, adapt)
    if num_streams < (had := source.config.num_streams):
        raise ToolError(
            f"{model} has {had} streams, and {num_streams} would drop trained tables. Ask for "
            f"{had} or more."
        )
    with workspace(folder) as work:
        _require_vacant(folder)  # Another process may have made it meanwhile.
        write_expanded(source, work, num_streams)
        work.rename(folder)


def write_expanded(source: Source, folder: Path, num_streams: int) -> None:
    """Fill the empty `folder`."""
    (folder / checkpoint.CONFIG_FILE).write_text(
        json.dumps(_config(source, num_streams), indent=2) + "\n"
    )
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
    old = checkpoint.table_names(source.config)
    new = checkpoint.table_names(replace(source.config, scale_seq_times=num_streams - 1))
    tables = {name: old[((j + 1) * len(old) - 1) // num_streams] for j, name in enumerate(new)}
    return {name: name for name in source.tensors if name not in tables} | tables


def _config(source: Source, num_streams: int) -> Fields:
    config, had = source.config, source.config.num_streams
    fields = source.fields | {
        "architectures": [checkpoint.CLASSIFIER if config.labels else checkpoint.ARCHITECTURE],
        "model_type": checkpoint.MODEL_TYPE,
        "auto_map": {auto: f"{_MODEL_CODE.stem}.{ours}" for auto, ours in _AUTO_CLASSES.items()},
        "scale_seq_times": num_streams - 1,
        # Rows advance n positions a token. This keeps tokens as far apart as they were in training.
        checkpoint.position_scale.FIELD: config.scale_seq_position_scale * num_streams / had,
    }
    if config.window:  # it counts rows, and spans the same tokens
        fields["sliding_window"] = -(-config.window.rows * num_streams // had)
    return fields


def _warn(message: str) -> None:
    print(f"Warning: {message}", file=sys.stderr)

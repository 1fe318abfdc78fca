"""A Qwen3 or Hidden Decoding checkpoint that passes the server's rules, read tensor by tensor."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401 - gives numpy the bfloat16 that safetensors asks it for
from numpy.typing import NDArray
from safetensors import safe_open

from scale_seq.errors import ToolError
from scale_seq.models.hub import fetch
from scale_seq.models.model_config import ARCHITECTURE, check_fields, read_json_object
from scale_seq.models.tensors import check_tensors, weight_files

CONFIG = "config.json"
HEAD = "lm_head.weight"
_WEIGHT_FILES = ("*.safetensors", "model.safetensors.index.json")
_ITEM_BYTES = {"F8_E4M3": 1, "BF16": 2, "F16": 2, "F32": 4, "I32": 4, "I64": 8}


def table_name(stream: int) -> str:
    table = f"scale_seq_embed_tokens_list.{stream - 1}" if stream else "embed_tokens"
    return f"model.{table}.weight"


class Stored(NamedTuple):
    file: Path
    num_bytes: int


@dataclass(frozen=True)
class Source:
    folder: Path
    config: dict[str, Any]  # A plain Qwen3 reads as one stream.
    rope: dict[str, Any]  # The RoPE settings, whichever way the config spells them.
    tensors: dict[str, Stored]

    @property
    def num_streams(self) -> int:
        return int(self.config["scale_seq_times"]) + 1

    def read(self, name: str) -> NDArray[Any]:
        with _open(self.tensors[name].file) as reader:
            return reader.get_tensor(name)


def open_source(model: str, other_files: Iterable[str] = (), *, plain_only: bool = True) -> Source:
    """`model` is a folder or a Hub name. A config that is refused costs no download of weights."""
    folder = Path(model).expanduser()
    on_hub = not folder.exists()
    if on_hub and (model.count("/") != 1 or model.startswith((".", "/", "~"))):
        raise ToolError(
            f"There is no folder {model}. Name a checkpoint's folder, or a model on Hugging Face "
            "as OWNER/NAME."
        )
    if on_hub:
        try:
            folder = fetch(model, [CONFIG])
        except ToolError as error:
            raise ToolError(
                f"There is no folder {model}, so it was taken for a Hub name. {error}"
            ) from None
    config = _read_config(folder, plain_only)
    checked = check_fields(config)
    if on_hub:
        fetch(model, [*_WEIGHT_FILES, *other_files], revision=folder.name)  # the config's commit
    check_tensors(folder, checked)
    return Source(folder, config, checked.rope, _list_tensors(weight_files(folder, checked)))


def _read_config(folder: Path, plain_only: bool) -> dict[str, Any]:
    if folder.is_file():
        raise ToolError(f"{folder} is a file. Name the folder that holds the checkpoint.")
    if (folder / "adapter_config.json").exists() and not (folder / CONFIG).exists():
        raise ToolError(
            f"{folder} holds a PEFT adapter, not a model. Save `model.merge_and_unload()`, and "
            "name that folder."
        )
    config = read_json_object(folder / CONFIG)
    if config.get("model_type") not in ("qwen3", "qwen3_scale_seq"):
        raise ToolError(
            f"{folder} holds a model of type {config.get('model_type')!r}. Name a dense Qwen3 "
            "(qwen3) or a Hidden Decoding checkpoint (qwen3_scale_seq)."
        )
    if plain_only and (quantisation := config.get("quantization_config")):
        method = (
            quantisation.get("quant_method") if isinstance(quantisation, dict) else quantisation
        )
        raise ToolError(f"{folder} is quantised ({method}). Name the model that it was made from.")
    if config.get("architectures") == ["Qwen3ForCausalLM"] and config["model_type"] == "qwen3":
        return {**config, "architectures": [ARCHITECTURE], "scale_seq_times": 0}
    return config


def _list_tensors(files: list[Path]) -> dict[str, Stored]:
    tensors = {}
    for file in files:
        with _open(file) as reader:
            for name in reader.offset_keys():
                entry = reader.get_slice(name)
                item_bytes = _ITEM_BYTES[entry.get_dtype()]
                tensors[name] = Stored(file, math.prod(entry.get_shape()) * item_bytes)
    return tensors


def _open(file: Path) -> Any:
    return safe_open(file, framework="np", backend="pread")  # Mapped pages would double the memory.

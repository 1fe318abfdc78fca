"""A Qwen3 or Hidden Decoding checkpoint that passes the server's rules, read tensor by tensor."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401 - gives numpy the bfloat16 that safetensors asks it for
from numpy.typing import NDArray
from safetensors import safe_open

from scale_seq.errors import ToolError
from scale_seq.models.checks import NUMPY, is_plain_qwen3, refuse_plain_qwen3, reporting
from scale_seq.models.download import fetch, fetch_weights
from scale_seq.models.rules import checkpoint

Fields = dict[str, Any]

_ITEM_BYTES = {"F8_E4M3": 1, "BF16": 2, "F16": 2, "F32": 4, "I32": 4, "I64": 8}


class Stored(NamedTuple):
    file: Path
    num_bytes: int


@dataclass(frozen=True)
class Source:
    folder: Path
    fields: Fields  # Those of config.json. A plain Qwen3 reads as one stream.
    config: checkpoint.Config
    tensors: dict[str, Stored]

    def read(self, name: str) -> NDArray[Any]:
        with _open(self.tensors[name].file) as reader:
            return reader.get_tensor(name)


@reporting()
def open_source(
    model: str,
    other_files: Iterable[str] = (),
    adapt: Callable[[Fields], Fields] = dict,
    takes_plain: bool = True,
) -> Source:
    """`model` is a folder or a Hub name. `adapt` may change the config's fields, or refuse them.

    A config that is refused costs no download of weights.
    """
    folder = Path(model).expanduser()
    on_hub = not folder.exists()
    if on_hub and (model.count("/") != 1 or model.startswith((".", "/", "~"))):
        raise ToolError(
            f"There is no folder {model}. Name a checkpoint's folder, or a model on Hugging Face "
            "as OWNER/NAME."
        )
    if on_hub:
        try:
            folder = fetch(model, [checkpoint.CONFIG_FILE])
        except ToolError as error:
            raise ToolError(
                f"There is no folder {model}, so it was taken for a Hub name. {error}"
            ) from None
    with checkpoint.naming(model):
        if on_hub:
            checkpoint.check_config(adapt(_read_fields(folder, takes_plain)))
            folder = fetch_weights(model, other_files)
        fields = adapt(_read_fields(folder, takes_plain))
        config = checkpoint.check_config(fields)
    files = checkpoint.check_weights(folder, config, NUMPY)
    return Source(folder, fields, config, _list_tensors(files))


def _read_fields(folder: Path, takes_plain: bool) -> Fields:
    if folder.is_file():
        raise ToolError(f"{folder} is a file. Name the folder that holds the checkpoint.")
    if (folder / "adapter_config.json").exists() and not (folder / checkpoint.CONFIG_FILE).exists():
        raise ToolError(
            f"{folder} holds a PEFT adapter, not a model. Save `model.merge_and_unload()`, and "
            "name that folder."
        )
    config = checkpoint.read_config_file(folder / checkpoint.CONFIG_FILE)
    if config.get("model_type") not in ("qwen3", "qwen3_scale_seq"):
        raise ToolError(
            f"{folder} holds a model of type {config.get('model_type')!r}. Name a dense Qwen3 "
            "(qwen3) or a Hidden Decoding checkpoint (qwen3_scale_seq)."
        )
    if not takes_plain:
        refuse_plain_qwen3(config)
    if is_plain_qwen3(config):
        return {**config, "architectures": [checkpoint.ARCHITECTURE], "scale_seq_times": 0}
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

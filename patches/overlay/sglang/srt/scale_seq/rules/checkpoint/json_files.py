"""The JSON files of a checkpoint."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from .errors import BadCheckpoint, MissingFile
from .values import SIZE, TOKEN_IDS, shown

CONFIG_FILE = "config.json"
_TOKENIZER_FILES = (
    "added_tokens.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
)


def read_json(file: Path) -> dict[str, Any]:
    """The object in a file, in whichever Unicode encoding an editor left it."""
    return _parse(file)


def read_config_file(file: Path) -> dict[str, Any]:
    """As `read_json`. A field that was added by hand must not lose to an older one further down."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        for name, value in pairs:
            if name in fields and fields[name] != value:
                raise BadCheckpoint(
                    f"{file} gives {name} twice, as {shown(fields[name])} and as {shown(value)}; "
                    "keep the one that you mean"
                )
            fields[name] = value
        return fields

    return _parse(file, object_pairs_hook=without_repeats)


def check_side_files(folder: Path) -> None:
    """The files that sglang reads along with config.json."""
    if (quantization := folder / "hf_quant_config.json").exists():
        raise BadCheckpoint(
            f"{quantization} asks for ModelOpt's quantized weights, which are not supported; "
            "remove it if the weights are plain"
        )
    file = folder / "generation_config.json"
    defaults = read_json(file) if file.exists() else {}
    for name, kind in (("eos_token_id", TOKEN_IDS), ("max_new_tokens", SIZE)):
        if not kind.or_null().fits(defaults.get(name)):
            raise BadCheckpoint(
                f"{name} is {shown(defaults[name])} in {file}; set it to {kind.wanted}"
            )


def check_tokenizer(folder: Path) -> None:
    """Without its files, transformers may make up a tokenizer that has no vocabulary."""
    found = {name: _read_strictly(folder / name) for name in _present(folder, *_TOKENIZER_FILES)}
    if "tokenizer.json" in found and "model" not in found["tokenizer.json"]:
        raise BadCheckpoint(f"{folder / 'tokenizer.json'} holds no tokenizer; copy it again")
    if not (
        _present(folder, "tokenizer.json", "tokenizer.model")
        or len(_present(folder, "vocab.json", "merges.txt")) == 2
        or "auto_map" in found.get("tokenizer_config.json", ())
    ):
        raise MissingFile(
            f"{folder} has no tokenizer; copy the model's tokenizer.json and tokenizer_config.json "
            "there, or launch with --tokenizer-path or --skip-tokenizer-init"
        )


def _read_strictly(file: Path) -> dict[str, Any]:
    """As a tokenizer does."""
    try:
        return _as_object(file, json.loads(file.read_text(encoding="utf-8")))
    except (OSError, UnicodeDecodeError, json.JSONDecodeError, RecursionError) as error:
        raise BadCheckpoint(
            f"{file} is cut off or is not JSON in UTF-8 ({error}); repair it, and save it as UTF-8 "
            "without a byte-order mark, not as UTF-16"
        ) from None


def _present(folder: Path, *names: str) -> list[str]:
    return [name for name in names if (folder / name).is_file()]


def _parse(file: Path, **options: Any) -> dict[str, Any]:
    try:
        value = json.loads(file.read_bytes(), **options)
    except OSError as error:
        raise BadCheckpoint(
            f"{file} cannot be read ({error.strerror}); restore it, or name the checkpoint's folder"
        ) from None
    except UnicodeDecodeError as error:
        raise BadCheckpoint(f"{file} is not Unicode text ({error}); save it as UTF-8") from None
    except (json.JSONDecodeError, RecursionError) as error:
        raise BadCheckpoint(f"{file} is cut off or is not JSON ({error}); repair it") from None
    return _as_object(file, value)


def _as_object(file: Path, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise BadCheckpoint(f"{file} holds no JSON object; copy it again")
    return value

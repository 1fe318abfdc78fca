"""Runs the server's checkpoint rules on a folder, from headers and a few rows, without torch."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ml_dtypes

from scale_seq.errors import ToolError
from scale_seq.models.rules import checkpoint

NUMPY = checkpoint.Arrays("np", lambda rows: rows.astype(ml_dtypes.bfloat16))
_ROWS_COMPARED = 256  # The lowest ids are common tokens, which any training moves.


@contextmanager
def reporting() -> Iterator[None]:
    """A broken rule becomes the tool's error, in the server's words."""
    try:
        yield
    except checkpoint.BadCheckpoint as error:
        raise ToolError(f"{error}.") from None


def is_plain_qwen3(fields: dict[str, Any]) -> bool:
    names = (fields.get("architectures"), fields.get("model_type"))
    return names == (["Qwen3ForCausalLM"], "qwen3") and not fields.get("scale_seq_times")


def refuse_plain_qwen3(fields: dict[str, Any]) -> None:
    if is_plain_qwen3(fields):
        raise checkpoint.BadCheckpoint(
            "this is a plain Qwen3, which stock sglang serves; to make a Hidden Decoding model of "
            "it, run `scale-seq expand FOLDER NEW --streams 2`. If it already has extra tables, "
            f"give config.json the architecture {checkpoint.ARCHITECTURE} and scale_seq_times"
        )


def read_config(folder: Path, file_name: str = checkpoint.CONFIG_FILE) -> checkpoint.Config:
    fields = checkpoint.read_config_file(folder / file_name)
    refuse_plain_qwen3(fields)
    config = checkpoint.check_config(fields)
    checkpoint.check_side_files(folder)
    return config


def count_tensors(files: list[Path]) -> int:
    with checkpoint.open_tensors(files, NUMPY) as tensors:
        return len(tensors)


def has_copied_tables(files: list[Path], config: checkpoint.Config) -> bool:
    """Whether two streams of a valid checkpoint begin with the same rows."""
    num_rows = min(_ROWS_COMPARED, config.vocab_size)
    with checkpoint.open_tensors(files, NUMPY) as tensors:
        tables = (tensors[name][:num_rows] for name in checkpoint.table_names(config))
        return len({NUMPY.to_bfloat16(rows).tobytes() for rows in tables}) < config.num_streams

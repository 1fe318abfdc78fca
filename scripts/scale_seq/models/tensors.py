"""A checkpoint's tensors, judged by the server's rules from their headers and a few rows."""

from __future__ import annotations

from pathlib import Path

from scale_seq.models.model_config import ModelConfig
from scale_seq.models.rules import NUMPY, checkpoint, reporting

_ROWS_COMPARED = 256  # The lowest ids are common tokens, which any training moves.


def check_tensors(folder: Path, config: ModelConfig) -> int:
    """Return the number of tensors, or raise an error that names the first at fault."""
    with reporting():
        files = checkpoint.check_weights(folder, config.for_rules(), NUMPY)
        with checkpoint.open_tensors(files, NUMPY) as tensors:
            return len(tensors)


def weight_files(folder: Path, config: ModelConfig) -> list[Path]:
    """The files that the server would load."""
    with reporting():
        return checkpoint.weight_files(folder, config.for_rules(), NUMPY)


def has_copied_tables(folder: Path, config: ModelConfig) -> bool:
    """Whether two streams of a valid checkpoint begin with the same rows."""
    num_rows = min(_ROWS_COMPARED, config.vocab_size)
    with checkpoint.open_tensors(weight_files(folder, config), NUMPY) as tensors:
        samples = {
            NUMPY.to_bfloat16(tensors[name][:num_rows]).tobytes() for name in config.table_shapes()
        }
    return len(samples) < config.num_streams

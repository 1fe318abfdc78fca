"""Check a checkpoint's tensors against its config, from the safetensors headers alone."""

from __future__ import annotations

import json
from pathlib import Path

from scale_seq.errors import ToolError, name_some
from scale_seq.models.model_config import ModelConfig, Shapes, read_json_object

_INDEX_FILE = "model.safetensors.index.json"
_HEAD = "lm_head.weight"
_DERIVED = "rotary_emb.inv_freq"  # Older checkpoints store it; the server ignores it.
_DTYPES = ("F32", "F16", "BF16")
_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.


def check_tensors(folder: Path, config: ModelConfig) -> int:
    """Return the number of tensors, or raise an error that names the ones at fault."""
    found: Shapes = {}
    for file in _weight_files(folder):
        shapes = _read_shapes(file)
        if repeated := found.keys() & shapes.keys():
            raise ToolError(f"{file} repeats {name_some(repeated)}. Remove the stale file.")
        found |= shapes
    expected = config.table_shapes() | config.body_shapes()
    if _HEAD in found or not config.tied_head:
        expected[_HEAD] = (config.vocab_size, config.hidden_size)

    faults = []
    if missing := expected.keys() - found.keys():
        faults.append(f"lacks {name_some(missing)}")
    if surplus := [name for name in found.keys() - expected.keys() if not name.endswith(_DERIVED)]:
        faults.append(f"has surplus {name_some(surplus)}")
    if misshapen := [
        f"{name} of shape {list(found[name])}, not {list(shape)}"
        for name, shape in expected.items()
        if found.get(name, shape) != shape
    ]:
        faults.append(f"has {name_some(misshapen, limit=3)}")
    if faults:
        raise ToolError(
            f"{folder} {'; '.join(faults)}. Its config.json says scale_seq_times = "
            f"{config.num_streams - 1}: correct the config, or fetch the weights again."
        )
    return len(found)


def _weight_files(folder: Path) -> list[Path]:
    if not (folder / _INDEX_FILE).exists():
        if files := sorted(folder.glob("*.safetensors")):
            return files
        raise ToolError(f"{folder} has no .safetensors file. Fetch the weights, or convert them.")
    weight_map = read_json_object(folder / _INDEX_FILE).get("weight_map")
    if not isinstance(weight_map, dict):
        raise ToolError(f"{folder / _INDEX_FILE} has no `weight_map`. Fetch it again.")
    return sorted({folder / str(name) for name in weight_map.values()})


def _read_shapes(file: Path) -> Shapes:
    if not file.is_file():
        raise ToolError(f"{file} is missing, or is a link to nothing. Fetch it again.")
    size = file.stat().st_size
    try:
        with file.open("rb") as stream:
            header_bytes = int.from_bytes(stream.read(8), "little")
            if header_bytes > min(size, _MAX_HEADER_BYTES):
                raise ValueError("the header runs past the end")
            header = json.loads(stream.read(header_bytes))
        header.pop("__metadata__", None)
        data_bytes = max((entry["data_offsets"][1] for entry in header.values()), default=0)
        needed = 8 + header_bytes + data_bytes
        shapes = {name: tuple(entry["shape"]) for name, entry in header.items()}
        not_float = [name for name, entry in header.items() if entry["dtype"] not in _DTYPES]
    except (ValueError, LookupError, TypeError, AttributeError):
        raise ToolError(
            f"{file} has no safetensors header: it is cut off, or is a Git LFS pointer. "
            "Fetch it again."
        ) from None
    if size < needed:
        raise ToolError(f"{file} is cut off at {size:,} of {needed:,} bytes. Fetch it again.")
    if not_float:
        raise ToolError(f"{name_some(not_float)} in {file} must be {' or '.join(_DTYPES)}.")
    return shapes

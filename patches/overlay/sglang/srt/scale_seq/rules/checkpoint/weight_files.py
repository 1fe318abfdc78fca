"""Which files of a folder are the weights. They are judged before any weight is loaded."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from .config import Config, quantisation_of
from .errors import BadCheckpoint, MissingFile, NoWeights
from .json_files import read_json
from .scales import check_scales, check_scheme
from .tensors import HEAD, Arrays, check_tensor, check_tie, is_derived, stored_tensors
from .values import shown

INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
_OTHER_FORMATS = ("*model*.bin", "*model*.pt", "*.gguf")
_WEIGHT_ENDINGS = (".weight", ".bias", ".weight_packed", ".weight_shape", "_scale", "_scale_inv")


def check_weights(folder: Path, config: Config, arrays: Arrays) -> list[Path]:
    """The files to load, which hold exactly the model that `config` describes."""
    files = weight_files(folder, config, arrays)
    stored = stored_tensors(config)
    shapes = {name: tensor.shape for name, tensor in stored.items()}
    with open_tensors(files, arrays) as tensors:
        check_scheme(quantisation_of(config), tensors)
        for name, tensor in tensors.items():
            check_tensor(shapes, name, tensor.get_shape())
            if tensor.get_dtype() not in stored[name].dtypes:
                wanted = " or ".join(", ".join(stored[name].dtypes).rsplit(", ", 1))
                raise BadCheckpoint(f"{name} is {tensor.get_dtype()}; save it as {wanted}")
        if missing := _missing(config, tensors):
            more = f" and {len(missing) - 1} more tensors" if len(missing) > 1 else ""
            raise BadCheckpoint(
                f"the checkpoint lacks {missing[0]}{more}; restore it, or correct config.json"
            )
        check_tie(config, tensors, arrays)
        check_scales(tensors)
    return files


@contextmanager
def open_tensors(files: Iterable[Path], arrays: Arrays) -> Iterator[dict[str, Any]]:
    """Each tensor as a lazy slice, which reads only the rows that are asked of it."""
    tensors: dict[str, Any] = {}
    homes: dict[str, Path] = {}
    with ExitStack() as open_files:
        for file in files:
            try:
                reader = open_files.enter_context(safe_open(file, framework=arrays.framework))
            except (SafetensorError, OSError) as error:
                raise BadCheckpoint(
                    f"{file} is cut off, damaged or a Git LFS pointer ({error}); copy it again"
                ) from None
            for name in reader.keys():  # noqa: SIM118 - not a dict
                if is_derived(name):
                    continue
                if name in homes:
                    raise BadCheckpoint(
                        f"{name} is stored twice, in {homes[name]} and {file}; "
                        "remove the stale file"
                    )
                tensors[name], homes[name] = reader.get_slice(name), file
        yield tensors


def _missing(config: Config, names: Collection[str]) -> list[str]:
    optional = {HEAD} if config.tie_word_embeddings else set()
    return [name for name in stored_tensors(config) if name not in names and name not in optional]


def weight_files(folder: Path, config: Config, arrays: Arrays) -> list[Path]:
    """The index says, or else the standard name. Failing both, each file's own tensors do."""
    visible = sorted(folder.glob("[!.]*.safetensors"))
    if not visible:
        has_others = any(file for pattern in _OTHER_FORMATS for file in folder.glob(pattern))
        raise (BadCheckpoint if has_others else NoWeights)(
            f"{folder} has no .safetensors file; fetch the weights, or save them as safetensors"
        )
    single, index = folder / SINGLE_FILE, folder / INDEX_FILE
    present, is_whole = {file.name for file in visible}, False
    if single in visible:
        with open_tensors([single], arrays) as tensors:
            is_whole = not _missing(config, tensors)
    if index.is_file():
        try:
            shards = _indexed_files(index, present)
        except MissingFile:  # transformers leaves the index when it saves one file over shards
            if not is_whole:
                raise
        else:
            if single in visible and single not in shards:
                raise BadCheckpoint(
                    f"{folder} holds two sets of weights: {SINGLE_FILE}, which transformers would "
                    f"load, and the shards that {INDEX_FILE} lists; remove the older set"
                )
            return shards
    if is_whole:
        return [single]
    return [file for file in visible if _holds_weights(file, arrays)] or visible


def _indexed_files(index: Path, present: set[str]) -> list[Path]:
    places = read_json(index).get("weight_map")
    if not (isinstance(places, dict) and places):
        raise BadCheckpoint(f"{index} has no weight_map; copy it again")
    for name in places.values():
        if not (isinstance(name, str) and name in present and (index.parent / name).is_file()):
            raise MissingFile(
                f"{index} lists {shown(name)}, which is missing from the safetensors files beside "
                "it; fetch that file, or remove the index if it is stale"
            )
    return [index.parent / name for name in sorted(set(places.values()))]


def _holds_weights(file: Path, arrays: Arrays) -> bool:
    """An adapter's or an optimizer's tensors have other names."""
    try:
        with open_tensors([file], arrays) as tensors:
            return any(
                name.startswith(("model.", "lm_head.", "score.")) and name.endswith(_WEIGHT_ENDINGS)
                for name in tensors
            )
    except BadCheckpoint:
        return file.name.startswith("model")  # a damaged shard is to be named, and not left out

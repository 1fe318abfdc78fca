"""Write a checkpoint's tensors under new names, with one shard in memory at a time."""

from __future__ import annotations

import json
import shutil
from pathlib import Path

from safetensors import SafetensorError
from safetensors.numpy import save_file
from tqdm import tqdm

from scale_seq.errors import ToolError
from scale_seq.models.rules import checkpoint
from scale_seq.models.source import Source

MAX_SHARD_BYTES = 2 * 10**9

Origins = dict[str, str]  # the name to write, and the source's name for that tensor


def write_shards(source: Source, origins: Origins, folder: Path) -> None:
    """`folder` already holds the config, whose permissions the shards get."""
    total_bytes = _size(source, origins)
    if total_bytes > (free_bytes := shutil.disk_usage(folder).free):
        raise ToolError(
            f"The weights take {total_bytes / 1e9:.2f} GB, and the disk has "
            f"{free_bytes / 1e9:.2f} GB free. Make room, or name a folder on another disk."
        )
    shards = _pack(source, origins)
    if len(shards) == 1:
        files = {checkpoint.SINGLE_FILE: shards[0]}
    else:
        files = {
            f"model-{number:05}-of-{len(shards):05}.safetensors": shard
            for number, shard in enumerate(shards, 1)
        }
        places = {name: file for file, shard in files.items() for name in shard}
        index = {"metadata": {"total_size": total_bytes}, "weight_map": places}
        (folder / checkpoint.INDEX_FILE).write_text(json.dumps(index, indent=2) + "\n")
    with tqdm(total=total_bytes, desc="Writing", unit="B", unit_scale=True) as progress:
        for file, shard in files.items():
            _write(source, shard, folder / file)
            progress.update(_size(source, shard))


def _size(source: Source, origins: Origins) -> int:
    return sum(source.tensors[origin].num_bytes for origin in origins.values())


def _pack(source: Source, origins: Origins) -> list[Origins]:
    """Shards no larger than the source's own, unless one tensor is."""
    files = {stored.file for stored in source.tensors.values()}
    limit_bytes = MAX_SHARD_BYTES
    if len(files) > 1:
        limit_bytes = min(limit_bytes, max(file.stat().st_size for file in files))
    shards: list[Origins] = []
    room_bytes = -1
    for name, origin in origins.items():
        num_bytes = source.tensors[origin].num_bytes
        if num_bytes > room_bytes:
            shards.append({})
            room_bytes = limit_bytes
        shards[-1][name] = origin
        room_bytes -= num_bytes
    return shards


def _write(source: Source, shard: Origins, file: Path) -> None:
    arrays = {origin: source.read(origin) for origin in set(shard.values())}
    try:
        save_file({name: arrays[origin] for name, origin in shard.items()}, file, {"format": "pt"})
    except SafetensorError as error:
        raise ToolError(
            f"Could not write {file.name} ({error}). Check the free space, then run this again."
        ) from None
    shutil.copymode(file.with_name(checkpoint.CONFIG_FILE), file)  # safetensors writes it private

"""One version of an adapter's files, from a folder that PEFT saved or from the Hub."""

from __future__ import annotations

import io
import json
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from huggingface_hub import snapshot_download

from sglang.srt.scale_seq.folders import Watch, resolved
from sglang.srt.scale_seq.lora.settings import CONFIG_FILE, Settings
from sglang.srt.scale_seq.rules import hub
from sglang.srt.scale_seq.rules.checkpoint import BadCheckpoint, read_config_file

_SAFETENSORS, _PICKLE, _ALL = "adapter_model.safetensors", "adapter_model.bin", "adapter_*"


class Saved(NamedTuple):
    settings: Settings
    tensors: Any
    checksum: str = ""  # of the files, by which the ranks see that they read the same
    folder: str = ""


def read(path: str) -> Saved:
    folder = Path(resolved(str(Path(path).expanduser())) if is_local(path) else _download(path))
    watch = Watch(folder, _ALL)
    try:
        return _read(folder, path)
    finally:
        watch.check()  # a change also explains any other fault


def is_local(path: str) -> bool:
    return path.startswith(("/", ".", "~")) or Path(path).exists()


def _download(repository: str) -> str:
    try:
        return str(snapshot_download(repository, allow_patterns=_ALL))
    except Exception as error:
        raise BadCheckpoint(
            f"{repository} is no folder, and the Hub did not give it: {hub.failure(error)}"
        ) from None


def _read(folder: Path, path: str) -> Saved:
    if not (folder / CONFIG_FILE).is_file():
        raise BadCheckpoint(f"{path} has no {CONFIG_FILE}; name the folder that PEFT saved")
    config = read_config_file(folder / CONFIG_FILE)
    settings = Settings(config)
    file = next((f for name in (_SAFETENSORS, _PICKLE) if (f := folder / name).is_file()), None)
    if file is None:
        raise BadCheckpoint(f"{path} has no {_SAFETENSORS}; copy it there")
    try:
        content = file.read_bytes()  # a mapped file that is cut short would end the process
        if file.name == _PICKLE:
            tensors = torch.load(io.BytesIO(content), "cpu", weights_only=True)
        else:
            tensors = safetensors.torch.load(content)
    except Exception as error:  # a damaged pickle may raise anything
        raise BadCheckpoint(
            f"{file} is cut off, damaged or a Git LFS pointer ({type(error).__name__}); "
            "copy it again"
        ) from None
    checksum = zlib.crc32(content, zlib.crc32(json.dumps(config).encode()))
    return Saved(settings, tensors, f"{checksum:08x}", str(folder))

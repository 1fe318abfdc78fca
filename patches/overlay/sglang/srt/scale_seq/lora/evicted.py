"""Adapters that `--max-loaded-loras` has put out of host memory.

Their folders may change meanwhile, and some came as tensors. So each rank keeps what it loaded in
a temporary file. sglang's messages have no field for this, so the HTTP process marks the id of an
adapter that it evicts, and the path of one that it wants back.
"""

from __future__ import annotations

import tempfile
from typing import IO

import torch

from sglang.srt.scale_seq.lora.adapter import Adapter, Factors

MARK = "evicted:"


class Evicted:
    def __init__(self) -> None:
        self._kept: dict[str, IO[bytes] | Adapter] = {}

    def keep(self, name: str, adapter: Adapter) -> None:
        if name in self._kept:
            return
        try:
            file = tempfile.TemporaryFile()  # noqa: SIM115 - it goes with its entry
            torch.save({fused: tuple(factors) for fused, factors in adapter.items()}, file)
            file.flush()
            self._kept[name] = file
        except (OSError, RuntimeError):  # the disk is full
            self._kept[name] = adapter

    def read(self, name: str) -> Adapter:
        if isinstance(kept := self._kept[name], dict):
            return kept
        kept.seek(0)
        return {fused: Factors(*pair) for fused, pair in torch.load(kept, "cpu").items()}

    def forget(self, name: str) -> None:
        self._kept.pop(name, None)

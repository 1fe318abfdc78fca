"""OUT.work, from which a run resumes, and OUT itself. Each file is replaced whole."""

from __future__ import annotations

import json
import os
import pickle
import shlex
import shutil
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from safetensors.torch import save_file

from scale_seq.errors import ToolError
from scale_seq.models.atomic_folder import is_vacant, workspace
from scale_seq.models.rules import checkpoint

_FORMAT = 1


@dataclass
class Record:
    model: str  # its fingerprint
    config: dict[str, Any]  # the draft's
    init: str | None  # the fingerprint of the draft that it started from
    format: int = _FORMAT
    start_seconds: float = 0  # of the last server
    generating_seconds: float = 0
    generated_tokens: int = 0
    training_seconds: float = 0
    trained_tokens: int = 0
    trained_until: float = 0  # when the newest sample of the last finished round was saved


class Work:
    def __init__(self, out: Path) -> None:
        self.out, self.folder = out, out.with_name(f"{out.name}.work")
        self.states, self.checkpoint = self.folder / "states", self.folder / "checkpoint.pt"
        self._record = self.folder / "run.json"
        self._lock = FileLock(self.folder / "lock", blocking=False)

    def read_record(self) -> Record | None:
        """None if this is the first run. It refuses folders that another program has filled."""
        record = None
        if self._record.exists():
            try:
                record = Record(**json.loads(self._record.read_bytes()))
            except (ValueError, TypeError):
                record = None
            if record is None or record.format != _FORMAT:
                raise self.unusable("is damaged, or from a later scale-seq")
        elif self.folder.exists() and not set(os.listdir(self.folder)) <= {"lock", "states"}:
            raise self.unusable("holds something other than a run of `draft`")
        if not is_vacant(self.out) and not (record and self._out_has(record.config)):
            raise ToolError(
                f"{self.out} is not empty. Name a new folder. To train a draft that is there "
                f"further, add --init {shlex.quote(str(self.out))}."
            )
        return record

    def unusable(self, fault: str) -> ToolError:
        return ToolError(f"{self.folder} {fault}. Remove it, or name another OUT.")

    def claim(self) -> None:
        self.states.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except Timeout:
            raise ToolError(
                f"Another run is using {self.folder}. Wait for it, or name another OUT."
            ) from None
        for file in (*self.folder.glob(".*.partial"), *self.states.glob(".*")):
            file.unlink()

    def release(self) -> None:
        self._lock.release()

    def write_record(self, record: Record) -> None:
        self.replace(self._record, lambda file: file.write_text(json.dumps(asdict(record))))

    def read_checkpoint(self) -> dict[str, Any] | None:
        if not self.checkpoint.exists():
            return None
        try:
            return dict(torch.load(self.checkpoint, "cpu", weights_only=True))
        except (RuntimeError, EOFError, pickle.UnpicklingError):
            raise ToolError(
                f"{self.checkpoint} is damaged. Remove it, and training starts again from the "
                "saved states."
            ) from None

    def publish(self, config: dict[str, Any], tensors: dict[str, torch.Tensor]) -> None:
        """A draft's config never changes, so a later round replaces only its weights."""
        with workspace(self.out) as new:
            (new / checkpoint.CONFIG_FILE).write_text(json.dumps(config, indent=2) + "\n")
            save_file(tensors, weights := new / checkpoint.SINGLE_FILE, {"format": "pt"})
            shutil.copymode(new / checkpoint.CONFIG_FILE, weights)  # safetensors writes it private
            if is_vacant(self.out):
                new.rename(self.out)
            else:
                weights.replace(self.out / weights.name)

    @staticmethod
    def replace(file: Path, write: Callable[[Path], object]) -> None:
        partial = file.with_name(f".{file.name}.partial")
        write(partial)
        partial.replace(file)

    def _out_has(self, config: dict[str, Any]) -> bool:
        try:
            return bool(checkpoint.read_json(self.out / checkpoint.CONFIG_FILE) == config)
        except (checkpoint.BadCheckpoint, OSError):
            return False

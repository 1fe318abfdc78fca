"""The answers whose states the server has saved, and batches of them."""

from __future__ import annotations

import os
import random
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError, safe_open

HELD_OUT, TRAINING = "held-out", "training"  # how the files' names start
MOST_PROMPT_TOKENS, MOST_NEW_TOKENS = 1024, 768

_SORTED_TOGETHER = 1024  # samples, so that a batch has little padding
_ALIGNMENT = 16  # of a batch's length, for the attention's mask
_BATCHES_AHEAD = 4


class Sample(NamedTuple):
    file: Path
    num_tokens: int
    prompt_tokens: int
    prompt_hash: int
    num_bytes: int
    saved_at: float


class Batch(NamedTuple):
    """Row r pairs the target's states at position r with the token after it."""

    tapped: torch.Tensor  # [samples, rows + 1, layers, hidden]. The last layer is the final one.
    tokens: torch.Tensor  # [samples, rows + 1]
    answer_rows: torch.Tensor  # of [samples * rows]: those whose token the model wrote


class Samples:
    def __init__(self, folder: Path, vocab_size: int) -> None:
        self.folder, self.token_counts = folder, np.zeros(vocab_size, np.int64)
        self._known: dict[str, Sample] = {}

    def refresh(self) -> None:
        names = {name for name in os.listdir(self.folder) if name.startswith((HELD_OUT, TRAINING))}
        self._known = {name: sample for name, sample in self._known.items() if name in names}
        for name in names - self._known.keys():
            try:
                self._known[name] = self._read(self.folder / name)
            except (SafetensorError, FileNotFoundError):  # as after a power cut
                (self.folder / name).unlink(missing_ok=True)

    @property
    def num_bytes(self) -> int:
        return sum(sample.num_bytes for sample in self._known.values())

    def held_out(self) -> list[Sample]:
        return list({sample.prompt_hash: sample for sample in self._answers(HELD_OUT)}.values())

    def training(self) -> list[Sample]:
        """None has a prompt that is held out."""
        unseen = {sample.prompt_hash for sample in self.held_out()}
        return [sample for sample in self._answers(TRAINING) if sample.prompt_hash not in unseen]

    def are_enough(self) -> bool:
        return bool(self.held_out() and self.training())

    def make_room(self, most_bytes: float, trained_until: float) -> None:
        """Deletes the oldest of those that the draft has learnt from."""
        excess = self.num_bytes - most_bytes
        for sample in sorted(self._known.values(), key=lambda sample: sample.saved_at):
            is_spent = sample.file.name.startswith(TRAINING) and sample.saved_at <= trained_until
            if excess > 0 and is_spent:
                sample.file.unlink()
                excess -= sample.num_bytes

    def _answers(self, kind: str) -> list[Sample]:
        known = (self._known[name] for name in sorted(self._known) if name.startswith(kind))
        return [sample for sample in known if sample.num_tokens > sample.prompt_tokens + 1]

    def _read(self, file: Path) -> Sample:
        with safe_open(file, framework="np") as reader:
            ids, start = reader.get_tensor("token_ids"), int(reader.metadata()["prompt_tokens"])
        if file.name.startswith(TRAINING):
            np.add.at(self.token_counts, ids[start:], 1)
        status, prompt_hash = file.stat(), hash(tuple(ids[:start].tolist()))
        return Sample(file, len(ids), start, prompt_hash, status.st_size, status.st_mtime)


def group(samples: list[Sample], batch_tokens: int) -> list[list[Sample]]:
    groups: list[list[Sample]] = []
    for sample in sorted(samples, key=lambda sample: -sample.num_tokens):
        if not groups or (len(groups[-1]) + 1) * groups[-1][0].num_tokens > batch_tokens:
            groups.append([])
        groups[-1].append(sample)
    return groups


def epochs(samples: list[Sample], batch_tokens: int, seed: int) -> Iterator[list[Sample]]:
    shuffler = random.Random(seed)
    while True:
        order = shuffler.sample(samples, len(samples))
        for start in range(0, len(order), _SORTED_TOGETHER):
            groups = group(order[start : start + _SORTED_TOGETHER], batch_tokens)
            yield from shuffler.sample(groups, len(groups))


def batches(groups: Iterable[list[Sample]], device: str) -> Iterator[Batch]:
    """Threads read ahead, into memory from which a GPU copies while it computes."""
    with ThreadPoolExecutor(_BATCHES_AHEAD) as threads:
        ahead: deque[Future[Batch]] = deque()
        for samples in groups:
            ahead.append(threads.submit(_load, samples, device))
            if len(ahead) > _BATCHES_AHEAD:
                yield _send(ahead.popleft().result(), device)
        for future in ahead:
            yield _send(future.result(), device)


def _send(batch: Batch, device: str) -> Batch:
    return Batch(*(tensor.to(device, non_blocking=True) for tensor in batch))


def _load(samples: list[Sample], device: str) -> Batch:
    num_rows = -(-(samples[0].num_tokens - 1) // _ALIGNMENT) * _ALIGNMENT
    size, pinned = (len(samples), num_rows + 1), device != "cpu"
    if pinned:
        torch.cuda.set_device(device)
    tokens, tapped, answer_rows = torch.zeros(size, dtype=torch.long), None, []
    for index, sample in enumerate(samples):
        with safe_open(sample.file, framework="pt") as reader:
            states, end = reader.get_tensor("hidden_states"), sample.num_tokens
            tokens[index, :end] = reader.get_tensor("token_ids")
        if tapped is None:
            tapped = torch.empty(*size, *states.shape[1:], dtype=states.dtype, pin_memory=pinned)
        tapped[index, :end], tapped[index, end:] = states, 0
        answer_rows.append(index * num_rows + torch.arange(sample.prompt_tokens - 1, end - 1))
    assert tapped is not None
    small = (each.pin_memory() if pinned else each for each in (tokens, torch.cat(answer_rows)))
    return Batch(tapped, *small)

"""Saves a finished request's states as RID.safetensors. The scheduler does not wait for that."""

from __future__ import annotations

import logging
import queue
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from sglang.srt.distributed.parallel_state import get_tp_group
from sglang.srt.scale_seq import switches
from sglang.srt.scale_seq.compat.scheduler import table_row
from sglang.srt.scale_seq.state import state_of
from sglang.srt.scale_seq.states import settings
from sglang.srt.scale_seq.states.taps import tap

if TYPE_CHECKING:
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.model_executor.model_runner import ModelRunner

logger = logging.getLogger(__name__)

_MOST_WAITING = 64  # files. Beyond that, a slow disk holds the scheduler up.


class Writer:
    def __init__(self, runner: ModelRunner, layers: list[int]) -> None:
        self._states, self._slots = tap(runner, layers), runner.req_to_token_pool.req_to_token
        self._folder, self._layers = Path(switches.states_folder()), ",".join(map(str, layers))
        self._waiting: queue.Queue[Any] = queue.Queue(_MOST_WAITING)
        threading.Thread(target=self._write_all, daemon=True).start()

    def save(self, req: Any) -> None:
        """Before the request gives up its slots. The model has not read its last token."""
        ids = [*req.origin_input_ids, *req.output_ids_through_stop[:-1]]
        slots = self._slots[table_row(req), : len(ids)]
        states = self._states.index_select(0, slots).to("cpu", non_blocking=True)
        copied = torch.cuda.current_stream().record_event() if slots.is_cuda else None
        tensors = {"token_ids": torch.tensor(ids, device="cpu"), "hidden_states": states}
        self._waiting.put((req.rid, tensors, len(req.origin_input_ids), copied))

    def _write_all(self) -> None:
        while True:
            name, tensors, prompt_tokens, copied = self._waiting.get()
            if copied:
                copied.synchronize()
            partial = self._folder / f".{name}.partial"
            metadata = {"layers": self._layers, "prompt_tokens": str(prompt_tokens)}
            try:
                save_file(tensors, partial, metadata)
                partial.replace(self._folder / f"{name}.safetensors")
            except (OSError, SafetensorError) as error:
                logger.error("Hidden Decoding: the states of %s were not saved (%s).", name, error)


@dataclass
class _TableState:
    """Of the table of slots, which the scheduler and the processor of its results share."""

    writer: Writer | None = None


def price(pricing: Any, pool: Any) -> None:
    config = pool.model_config
    if config.is_scale_seq:
        values = len(settings.layers(config)) * config.hidden_size
        pricing._cell_size += values * config.dtype.itemsize


def allocate(scheduler: Scheduler) -> None:
    runner, layers = scheduler.tp_worker.model_runner, settings.layers(scheduler.model_config)
    if layers and get_tp_group().rank_in_group == 0:
        state_of(runner.req_to_token_pool, _TableState).writer = Writer(runner, layers)


def save_if_asked(processor: Any, req: Any) -> None:
    writer = state_of(processor.req_to_token_pool, _TableState).writer
    if writer and settings.is_asked(req.sampling_params.custom_params):
        writer.save(req)

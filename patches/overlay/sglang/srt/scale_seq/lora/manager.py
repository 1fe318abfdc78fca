"""Stands in for sglang's `LoRAManager`, whose layers and kernels count a token as one row."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from sglang.srt.lora.eviction_policy import get_eviction_policy
from sglang.srt.managers.io_struct import LoRAUpdateOutput
from sglang.srt.model_executor.runner_utils.capture_mode import get_capture_lora_variant
from sglang.srt.runtime_context import get_lora, get_parallel
from sglang.srt.scale_seq.compat import lora as compat
from sglang.srt.scale_seq.folders import CHANGED
from sglang.srt.scale_seq.lora import files, flags
from sglang.srt.scale_seq.lora.adapter import Adapter, assemble, check_fits
from sglang.srt.scale_seq.lora.evicted import MARK, Evicted
from sglang.srt.scale_seq.lora.pool import BASE, Pool
from sglang.srt.scale_seq.lora.projections import AdaptedProjections
from sglang.srt.scale_seq.model.layout import Layout
from sglang.srt.scale_seq.ranks import from_each_rank
from sglang.srt.scale_seq.rules.checkpoint import BadCheckpoint

if TYPE_CHECKING:
    from sglang.srt.lora.lora_registry import LoRARef
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch
    from sglang.srt.model_executor.model_runner import ModelRunner

logger = logging.getLogger(__name__)


class Manager(compat.GraphSupport):
    """Every loaded adapter is in host memory. It gets a slot of the pool when a batch needs it."""

    def __init__(self, runner: ModelRunner) -> None:
        args, parallel = get_lora(), get_parallel()
        self.layout = Layout(runner.model_config.hf_config, parallel.tp_rank, parallel.tp_size)
        self.dtype = runner.dtype
        self._num_slots = getattr(args, compat.NUM_SLOTS)
        self._eviction = get_eviction_policy(getattr(args, compat.EVICTION_POLICY))
        self._slots: dict[str, int] = {}
        self._evicted = Evicted()
        self.lora_refs: dict[str, LoRARef] = {ref.lora_id: ref for ref in args.lora_paths}
        self._adapters = {}
        for ref in args.lora_paths:
            with flags.loading(ref.lora_path):
                saved = flags.read_as_checked(ref.lora_path)
                if len(set(from_each_rank(saved.checksum))) > 1:
                    raise BadCheckpoint(CHANGED)
                self._adapters[ref.lora_id] = flags.fitted(saved, args, self.layout, self.dtype)
        targets, max_rank = flags.room(args, list(self._adapters.values()))
        self.memory_pool = pool = Pool(
            self.layout, targets, self._num_slots, max_rank, self.dtype, runner.device
        )
        for index, layer in enumerate(runner.model.model.layers):
            layer.project = AdaptedProjections(layer, index, pool)
        logger.info(
            "Hidden Decoding: %.2f GB hold %d adapters of rank up to %d on %s.",
            *(pool.nbytes / 1e9, self._num_slots, max_rank, ", ".join(sorted(targets))),
        )

    @property
    def num_pinned_loras(self) -> int:
        return len(self._pinned())

    def adapter(self, lora_id: str) -> Adapter | None:
        return self._adapters.get(lora_id)

    def load_lora_adapter(self, ref: LoRARef) -> LoRAUpdateOutput:
        if ref.lora_path.startswith(MARK):
            return self.load(ref, lambda: (self._evicted.read(ref.lora_name), ""))
        if ref.lora_path == "__tensor__":  # sglang reloads any name that a request asks for
            return self._reply(f"{ref.lora_name} came from tensors; load it from tensors again.")
        return self.load(ref, lambda: self.assemble(files.read(ref.lora_path)))

    def assemble(self, saved: files.Saved) -> tuple[Adapter, str]:
        return assemble(saved.settings, saved.tensors, self.layout, self.dtype), saved.checksum

    def load(self, ref: LoRARef, build: Callable[[], tuple[Adapter, str]]) -> LoRAUpdateOutput:
        """On every rank or on none. Whatever goes wrong, the server stays as it was."""
        adapter, checksum, fault = Adapter(), "", None
        try:
            self._check_place(ref)
            adapter, checksum = build()
            check_fits(adapter, self.memory_pool.max_rank, self.memory_pool.targets)
        except Exception as error:
            fault = str(error) if isinstance(error, BadCheckpoint) else repr(error)
        faults, checksums = zip(*from_each_rank((fault, checksum)), strict=True)
        if fault := next(filter(None, faults), CHANGED if len(set(checksums)) > 1 else None):
            return self._reply(f"Hidden Decoding: cannot load {ref.lora_name}: {fault}.")
        if not ref.lora_path.startswith(MARK):
            self._evicted.forget(ref.lora_name)
        self.lora_refs[ref.lora_id], self._adapters[ref.lora_id] = ref, adapter
        return self._reply(checksum=checksum)

    def unload_lora_adapter(self, ref: LoRARef) -> LoRAUpdateOutput:
        """It keeps its slot until that is needed, for an aborted request takes one more step."""
        lora_id = ref.lora_id.removeprefix(MARK)
        self.lora_refs.pop(lora_id, None)
        if (adapter := self._adapters.pop(lora_id, None)) and lora_id != ref.lora_id:
            self._evicted.keep(ref.lora_name, adapter)
        else:
            self._evicted.forget(ref.lora_name)
        return self._reply()

    def validate_lora_batch(self, ids: set[str | None]) -> bool:
        """As in sglang, the base model counts as one."""
        return len(ids | self._pinned()) <= self._num_slots

    def fetch_new_loras(self, ids: set[str | None], pp_loras: Any = None) -> None:
        for lora_id in sorted(filter(None, ids)):
            if lora_id in self._adapters:
                if lora_id not in self._slots:
                    self._slots[lora_id] = slot = self._free_slot(ids)
                    self.memory_pool.fill(slot, self._adapters[lora_id])
                self._eviction.mark_used(lora_id)

    def prepare_lora_batch(self, batch: ForwardBatch) -> None:
        slots = [self._slots.get(lora_id, BASE) for lora_id in batch.lora_ids]
        is_adapted, is_decode = max(slots) != BASE, batch.forward_mode.is_decode()
        if batch.rids is None:  # no request's: a graph is being recorded
            self.memory_pool.in_use = not (is_decode and get_capture_lora_variant() == "nolora")
        else:
            self.memory_pool.in_use = is_adapted
        if not is_adapted:
            slots = []
        elif not is_decode:
            pairs = zip(slots, batch.extend_seq_lens_cpu, strict=True)
            slots = [slot for slot, num_tokens in pairs for _ in range(num_tokens)]
        self.memory_pool.route(slots)

    def prepare_chains(self, ids: list[str | None], width: int) -> bool:
        """For a speculative step. Returns whether any of its requests has an adapter."""
        self.fetch_new_loras(set(ids))
        slots = [self._slots.get(lora_id or "", BASE) for lora_id in ids for _ in range(width)]
        self.memory_pool.in_use = is_adapted = max(slots) != BASE
        self.memory_pool.route(slots if is_adapted else [])
        return is_adapted

    def reset_lora_batch(self) -> None:
        self.memory_pool.in_use = False

    def _pinned(self) -> set[str]:
        return {lora_id for lora_id, ref in self.lora_refs.items() if ref.pinned}

    def _free_slot(self, needed: set[str | None]) -> int:
        if len(self._slots) < self._num_slots:
            return len(self._slots)
        idle = self._slots.keys() - needed - self._pinned()
        victim = self._eviction.select_victim((idle - self._adapters.keys()) or idle)
        self._eviction.remove(victim)
        return self._slots.pop(victim)

    def _check_place(self, ref: LoRARef) -> None:
        if not ref.lora_name:
            raise BadCheckpoint("lora_name is empty, which means the base model; give it a name")
        if any(ref.lora_name == other.lora_name for other in self.lora_refs.values()):
            raise BadCheckpoint("it is already loaded; unload it first")  # sglang reads these words
        flags.check_pinned(self.num_pinned_loras + bool(ref.pinned), self._num_slots)

    def _reply(self, fault: str = "", checksum: str = "") -> LoRAUpdateOutput:
        """`agreement.py` takes the checksum out."""
        loaded = {
            ref.lora_name: ref.lora_path.removeprefix(MARK) for ref in self.lora_refs.values()
        }
        return LoRAUpdateOutput(
            success=not fault, error_message=fault or checksum, loaded_adapters=loaded
        )


def create(proceed: Callable[[], None], runner: ModelRunner) -> None:
    runner.lora_manager = Manager(runner)


def records_plain_graphs(proceed: Callable[[], bool], runner: ModelRunner) -> bool:
    return True

"""Weight updates that either change every rank or leave the old weights serving.

sglang's updater first runs against a stand-in for the model, which only takes delivery. The
ranks judge what arrived and compare their verdicts before any of them copies a tensor. If the
copying itself fails, the state notes that the weights are not whole.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Iterator
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from sglang.srt.distributed.parallel_state import get_pp_group, get_tp_group
from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater
from sglang.srt.scale_seq.compat.scheduler import replica_of
from sglang.srt.scale_seq.folders import Watch, resolved
from sglang.srt.scale_seq.model import weights
from sglang.srt.scale_seq.ranks import from_each_rank
from sglang.srt.scale_seq.rules.checkpoint import BadCheckpoint
from sglang.srt.scale_seq.weights.state import WeightState

Outcome = tuple[bool, str]
Delivery = Callable[[WeightUpdater], Outcome]

_ONLY_FROM_DISK = "{} is not supported with --pp-size above 1; update from disk"

_RELEASED = "the weights are released; call resume_memory_occupation with the tag weights first"

_objection: ContextVar[str | None] = ContextVar("objection", default=None)


@contextlib.contextmanager
def refusing(reason: str | None) -> Iterator[None]:
    """Given a reason, an update in this block is received and then rejected."""
    token = _objection.set(reason)
    try:
        yield
    finally:
        _objection.reset(token)


class _Inbox(nn.Module):
    tensors: Iterable[tuple[str, torch.Tensor]] = ()

    def load_weights(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
        self.tensors = tensors


class _Inspector(nn.Module):
    """Reads a checkpoint's tensors and keeps none."""

    def load_weights(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
        for pair in tensors:
            weights.check_finite([pair])


class _Copier(nn.Module):
    """Hides the model's layers from sglang, which would quantise FP8 weights a second time."""

    def __init__(self, model: weights.Model) -> None:
        super().__init__()
        self.load_weights = functools.partial(weights.copy_in, model)


class _Loader:
    """Copies tensors in, and notes whether they changed the first table."""

    def __init__(self, model: weights.Model) -> None:
        self.model, self.changes_first_table = model, False

    def __call__(self, tensors: list[tuple[str, torch.Tensor]]) -> None:
        weights.check_update(self.model, tensors)
        self.copy(tensors)

    def copy(self, tensors: list[tuple[str, torch.Tensor]]) -> None:
        """They have been checked."""
        self.changes_first_table |= weights.changes_first_table(self.model, dict(tensors))
        weights.copy_in(self.model, tensors)


class _Relay(nn.Module):
    """Passes each bucket on at once, since the checkpoint engine reuses its buffer."""

    def __init__(self, model: weights.Model) -> None:
        super().__init__()
        self.load = _Loader(model)
        self.names: set[str] = set()  # of every bucket, loaded or not
        self.loaded: set[str] = set()

    def load_weights(self, bucket: list[tuple[str, torch.Tensor]]) -> None:
        self.names.update(dict(bucket))
        self.load(bucket)
        self.loaded.update(dict(bucket))


@dataclasses.dataclass(frozen=True)
class Sealed:
    """Tensors that are still pickled. sglang would unpickle them outside any error handling."""

    unpickle: Callable[[], Any]

    def __iter__(self) -> Iterator[Any]:
        """Until it is opened, sglang finds no tensor in it."""
        return iter(())

    def open(self) -> Any:
        try:
            return self.unpickle()
        except Exception as error:
            raise BadCheckpoint(
                f"a payload in serialized_named_tensors is missing or unreadable ({error!r}); make "
                "one for each rank with MultiprocessingSerializer.serialize, in a process that "
                "outlives the update"
            ) from None


class CheckedUpdater(WeightUpdater):
    @property
    def state(self) -> WeightState:
        state: WeightState = self.get_model_runner().scale_seq_state
        return state

    def update_weights_from_disk(
        self, model_path: str, load_format: str, recapture_cuda_graph: bool = False
    ) -> Outcome:
        """Weights change in place, so the graphs see them without being captured again."""
        folder = resolved(model_path)
        watch = Watch(folder, "*.safetensors")

        def open_files(updater: WeightUpdater) -> Outcome:
            weights.check_updatable(self.get_model())
            _check_format(load_format, ("auto", "safetensors"))
            outcome: Outcome = updater.update_weights_from_disk(folder, load_format)
            watch.check()
            return outcome

        old_path = self.model_config.model_path
        problem = self._rehearse(open_files, _Inspector())
        self.model_config.model_path = old_path
        if problem:
            return self._rejected(problem)
        model = self.get_model()
        stand_in = {
            "get_model": lambda: _Copier(model),
            "update_model_fields": lambda _, **fields: self.update_model_fields(model, **fields),
        }
        updater = WeightUpdater(**fields_of(self) | stand_in)
        return self._commit(
            functools.partial(open_files, updater), self.state.names, _Loader(model)
        )

    def update_weights_from_tensor(
        self, named_tensors: Sealed, load_format: str | None = None
    ) -> Outcome:
        # Stages cannot compare verdicts, and each opens a payload of its own or a handle that only
        # the first can use. One could fail while the first reports success.
        if get_pp_group().world_size > 1:
            return self._rejected(_ONLY_FROM_DISK.format("an update from tensors"))

        def unpack(updater: WeightUpdater) -> Outcome:
            _check_format(load_format, (None, "flattened_bucket"))
            outcome: Outcome = updater.update_weights_from_tensor(named_tensors.open(), load_format)
            return outcome

        return self.load_delivered(unpack)

    def update_weights_from_ipc(self, recv_req: Any) -> Outcome:
        if self.device == "cpu":
            return self._rejected("the checkpoint engine needs a GPU; update from tensors")
        if problem := self._obstacle():
            return self._rejected(problem)
        relay = _Relay(self.get_model())
        runner = SimpleNamespace(model=relay, server_args=self.get_model_runner().server_args)
        stand_in = {"get_model_runner": lambda: runner}

        def stream() -> Outcome:
            updater = WeightUpdater(**fields_of(self) | stand_in)
            success, message = updater.update_weights_from_ipc(recv_req)
            if refused := relay.names - relay.loaded:
                return False, f"the bucket with {min(refused)} was refused ({message})"
            return success, message

        return self._commit(stream, relay.names, relay.load)

    def init_weights_update_group(
        self, address: str, port: int, rank_offset: int, *args: Any, **kwargs: Any
    ) -> Outcome:
        """The replicas' ranks follow each other in the group."""
        if get_pp_group().world_size > 1:  # every stage would join under the same rank
            return self._rejected(_ONLY_FROM_DISK.format("an update group"))
        first = rank_offset + replica_of(self.get_model_runner()) * get_tp_group().world_size
        outcome: Outcome = super().init_weights_update_group(address, port, first, *args, **kwargs)
        return outcome

    def load_delivered(self, deliver: Delivery, announced: Collection[str] = ()) -> Outcome:
        """Load the tensors that `deliver` hands to the model, if all ranks find theirs sound."""
        inbox, model = _Inbox(), self.get_model()

        def deliver_and_check(updater: WeightUpdater) -> Outcome:
            success, message = deliver(updater)
            if success:
                weights.check_update(model, list(inbox.tensors))
            return success, message

        if problem := self._rehearse(deliver_and_check, inbox):
            # A rank that could not read the call has no names, and all must note the same.
            names = from_each_rank([str(name) for name, _ in inbox.tensors] or announced)
            self.state.refuse(names[0] if all(names) else None)
            return self._rejected(problem)
        loader = _Loader(model)

        def load() -> Outcome:
            loader.copy(list(inbox.tensors))
            return True, "Succeeded to update model weights."

        return self._commit(load, dict(inbox.tensors), loader)

    def _commit(
        self, load: Callable[[], Outcome], names: Collection[str], loader: _Loader
    ) -> Outcome:
        """`load` writes to the model, and cannot be undone. The other two are read after it."""
        try:
            success, message = load()
            # The sender may write to its buffer as soon as it has the reply.
            torch.get_device_module(self.device).synchronize()
        except Exception as error:
            success, message = False, repr(error)
        verdicts = from_each_rank((success, message, bool(names)))
        problems = [message for success, message, _ in verdicts if not success]
        if not problems:
            self.state.receive(names, any(from_each_rank(loader.changes_first_table)))
            if self.state.missing:
                message += f" Requests get HTTP 503, as {self.state.gap()}"
            return True, message
        if not any(has_begun for _, _, has_begun in verdicts):
            return self._rejected(problems[0])
        self.state.lose(self.state.names, "an update that failed midway")
        return False, f"Hidden Decoding: {problems[0].rstrip('.')}. Now {self.state.gap()}"

    def _obstacle(self) -> str | None:
        return _RELEASED if self.state.is_released else _objection.get()

    def _rejected(self, problem: str) -> Outcome:
        return False, f"Hidden Decoding: {problem.rstrip('.')}. {self.state.after_refusal()}"

    def _rehearse(self, deliver: Delivery, inbox: nn.Module) -> str | None:
        """The first problem that any tensor-parallel rank has with the delivery."""
        stand_in = {"get_model": lambda: inbox, "update_model_fields": lambda *_, **__: None}
        try:
            success, message = deliver(WeightUpdater(**fields_of(self) | stand_in))
        except BadCheckpoint as error:
            success, message = False, str(error)
        except Exception as error:  # the request's fault, whatever it is: no weight has changed
            success, message = False, f"the update cannot be read ({error!r})"
        return next(filter(None, from_each_rank(self._obstacle() if success else message)), None)


def fields_of(updater: WeightUpdater) -> dict[str, Any]:
    return {field.name: getattr(updater, field.name) for field in dataclasses.fields(updater)}


def _check_format(load_format: str | None, allowed: tuple[str | None, ...]) -> None:
    if load_format not in allowed:
        choices = " or ".join(choice or "none" for choice in allowed)
        raise BadCheckpoint(
            f"load_format {load_format} is not supported in this update; use {choices}"
        )

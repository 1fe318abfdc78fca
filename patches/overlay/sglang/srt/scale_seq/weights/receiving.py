"""How an update reaches the checked updater: from a distributed group, or in pickles."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from sglang.srt.scale_seq.compat.scheduler import replica_of
from sglang.srt.scale_seq.replicas.routes import BY_REPLICA
from sglang.srt.scale_seq.rules.checkpoint import BadCheckpoint
from sglang.srt.scale_seq.weights.state import WeightState, weights_of
from sglang.srt.scale_seq.weights.updater import (
    CheckedUpdater,
    Outcome,
    Sealed,
    WeightUpdater,
    fields_of,
)
from sglang.srt.utils import MultiprocessingSerializer

if TYPE_CHECKING:
    from sglang.srt.managers.tp_worker import TpModelWorker
    from sglang.srt.model_executor.model_runner import ModelRunner


class _ReceivingUpdater(CheckedUpdater):
    """For a release whose updater receives a group's tensors itself."""

    def update_weights_from_distributed(
        self,
        names: list[str],
        dtypes: list[str],
        shapes: list[list[int]],
        group_name: str,
        load_format: str | None = None,
    ) -> Outcome:
        """Even a bad tensor is received before it is judged, or the trainer would wait for ever."""

        def receive(updater: WeightUpdater) -> Outcome:
            _check_lengths(names, dtypes, shapes)
            for dtype in dtypes:
                if not isinstance(
                    getattr(torch, str(dtype).removeprefix("torch."), 0), torch.dtype
                ):
                    raise BadCheckpoint(f"{dtype} is not a dtype; name one as torch does")
            plain = [str(dtype).removeprefix("torch.") for dtype in dtypes]
            outcome: Outcome = updater.update_weights_from_distributed(
                names, plain, shapes, group_name, load_format
            )
            # sglang warns of a partial update, but only the stand-in has been touched.
            return outcome[0], outcome[1].partition(" The full weights")[0]

        return self.load_delivered(receive, names)


class _SessionUpdater(CheckedUpdater):
    """For a release that takes updates in a session, and hands them over already received."""

    def begin_weight_update(self) -> None:
        """Plain weights need no unpacking, and quantized ones take no update."""
        self.state.begin_session()

    def end_weight_update(self, *, run_post_load: bool) -> None:
        """sglang would quantize FP8 weights a second time."""

    def receive_weights_from_distributed(self, **given: Any) -> Any:
        """Some releases would receive as many tensors as the shortest list has, and succeed."""
        try:
            _check_lengths(given["names"], given["dtypes"], given["shapes"])
            return super().receive_weights_from_distributed(**given)
        except Exception:
            self.state.refuse(given["names"])
            raise

    def load_weights_from_distributed(
        self, named_tensors: list[tuple[str, torch.Tensor]]
    ) -> Outcome:
        return self.load_delivered(
            lambda updater: updater.load_weights_from_distributed(named_tensors)
        )


def end_session(proceed: Callable[[], Any], manager: Any) -> Any:
    reply, state = proceed(), weights_of(manager.tp_worker.model_runner)
    if reply.success and state and (failure := state.end_session()):
        reply.success, reply.message = False, f"Hidden Decoding: {failure}"
    return reply


def _check_lengths(names: list[str], dtypes: list[str], shapes: list[list[int]]) -> None:
    if not len(names) == len(dtypes) == len(shapes):
        raise BadCheckpoint("names, dtypes and shapes differ in length; give one each a tensor")


def use_receiving_updater(runner: ModelRunner) -> None:
    _use(_ReceivingUpdater, runner)


def use_session_updater(runner: ModelRunner) -> None:
    _use(_SessionUpdater, runner)


def _use(updater: type[CheckedUpdater], runner: ModelRunner) -> None:
    has_dummies = runner.server_args.load_format == "dummy"
    runner.scale_seq_state = WeightState(runner.model_config.hf_config, has_dummies)
    runner.weight_updater = updater(**fields_of(runner.weight_updater))


def seal(unpickle: Callable[[], Any], worker: TpModelWorker) -> Sealed:
    def own_payload() -> Any:
        payload = unpickle()
        if isinstance(payload, dict) and BY_REPLICA in payload:
            own = payload[BY_REPLICA][replica_of(worker.model_runner)]
            return MultiprocessingSerializer.deserialize(own)
        return payload

    return Sealed(own_payload)

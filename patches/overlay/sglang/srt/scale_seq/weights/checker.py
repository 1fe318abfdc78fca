"""`/weights_checker`, from digests: a snapshot copies no weight, and a reset allocates nothing."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from sglang.srt.distributed.parallel_state import get_tp_group
from sglang.srt.scale_seq.model.weights import parameter_name
from sglang.srt.scale_seq.rules.checkpoint import HEAD, table_names
from sglang.srt.scale_seq.weights.state import WeightState, weights_of

if TYPE_CHECKING:
    from sglang.srt.model_executor.model_runner import ModelRunner

Tensors = dict[str, torch.Tensor]

_CHUNK_BYTES = 16 * 2**20


class _Failed(ValueError):
    """sglang makes it the reply's message."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"Hidden Decoding: {reason}")


def check_all(proceed: Callable[[], Any], runner: ModelRunner, action: str) -> Any:
    return check(proceed, runner, action, False, None, None, None)


def check_unskipped(
    proceed: Callable[[], Any],
    runner: ModelRunner,
    action: str,
    _allow_quant_error: bool,
    skipped: Sequence[str] | None,
    role: str | None,
) -> Any:
    return check(proceed, runner, action, False, skipped, None, role)


def check(
    proceed: Callable[[], Any],
    runner: ModelRunner,
    action: str,
    _allow_quant_error: bool,
    skipped: Sequence[str] | None,
    names: Sequence[str] | None,
    role: str | None,
) -> Any:
    if (state := weights_of(runner)) is None:
        return proceed()
    if state.is_released:
        raise _Failed("the weights are released; call resume_memory_occupation first.")
    tensors = _weights(runner)
    chosen = {
        name: tensor
        for name, tensor in tensors.items()
        if not any(part in name for part in skipped or ())
    }
    match action:
        case "snapshot":
            state.snapshot = _digests(tensors)
        case "reset_tensors":
            _reset(runner, state, chosen)
        case "compare":
            _compare(state.snapshot, chosen)
        case "checksum":
            return _report(runner, chosen, role)
        case "raw_checksum":
            if unknown := sorted(set(names or ()) - tensors.keys()):
                raise _Failed(f"no weight is called {unknown[0]}; checksum lists their names.")
            return _report(runner, {name: tensors[name] for name in names or tensors}, role)
        case _:
            raise _Failed(
                f"{action!r} is no action; use snapshot, reset_tensors, compare or checksum."
            )
    return None


def _weights(runner: ModelRunner) -> Tensors:
    """Each table under its checkpoint name. RoPE's buffers are no weights: no update has them."""
    tables = runner.model.model.embed_tokens.tables
    others = {name: p.data for name, p in runner.model.named_parameters() if p is not tables}
    return dict(zip(table_names(runner.model.config), tables.data, strict=True)) | others


def _digests(tensors: Tensors) -> dict[str, str]:
    digests = {}
    for name, tensor in tensors.items():
        digest = hashlib.sha256()
        for chunk in tensor.reshape(-1).view(torch.uint8).split(_CHUNK_BYTES):
            digest.update(chunk.cpu().numpy().data)
        digests[name] = digest.hexdigest()
    return digests


def _reset(runner: ModelRunner, state: WeightState, tensors: Tensors) -> None:
    for tensor in tensors.values():
        tensor.fill_(torch.nan)
    lost = {name for name in state.names if parameter_name(name) in tensors}
    if HEAD in tensors and HEAD not in state.names:  # a tied head comes with the first table
        lost.add(table_names(runner.model.config)[0])
    state.lose(lost, "the weights checker's reset_tensors")


def _compare(snapshot: dict[str, str] | None, tensors: Tensors) -> None:
    if snapshot is None:
        raise _Failed("there is nothing to compare with; send the action snapshot first.")
    changed = [name for name, digest in _digests(tensors).items() if digest != snapshot[name]]
    if get_tp_group().world_size > 1:  # only the first rank replies
        changed = sorted(set().union(*get_tp_group().all_gather_object(changed)))
    if changed:
        raise _Failed(f"these differ from the snapshot: {', '.join(changed)}.")


def _report(runner: ModelRunner, tensors: Tensors, role: str | None) -> dict[str, Any]:
    digests = _digests(tensors)
    whole = "".join(name + digests[name] for name in sorted(digests))
    place = runner._weight_checker._parallelism_info(**({"role": role} if role else {}))
    return {
        "checksums": digests,
        "per_gpu_checksum": hashlib.sha256(whole.encode()).hexdigest(),
        "parallelism_info": place.model_dump(),
    }

"""Penalties and `min_new_tokens` before sglang 1.0.1, worked out from each request's output.

sglang keeps counts of its own. They lag a token under the overlap scheduler, start again after a
retraction, and miss all but one token of a chain. These keep no state, and touch only the logits of
tokens that have occurred. The host does not wait for the device.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from sglang.srt.scale_seq.state import state_of

if TYPE_CHECKING:
    from sglang.srt.managers.schedule_batch import ScheduleBatch


class Outputs(NamedTuple):
    """The tokens generated before each row of logits, one entry for each occurrence."""

    rows: torch.Tensor
    tokens: torch.Tensor
    counts: torch.Tensor | int  # 1, or 0 for an entry that pads by repeating another
    lengths: torch.Tensor  # [rows]


@dataclass
class _Step:
    """Of a batch's sampling info, from its forward pass to its sampling."""

    pending: tuple[list[Any], Outputs] | None = None


def leave_to_us(proceed: Callable[..., None], _: Any, _size: int, batch: ScheduleBatch) -> None:
    proceed(penalizers=set()) if batch.model_config.is_scale_seq else proceed()


def are_asked_for(reqs: Sequence[Any]) -> bool:
    return any(
        (p := req.sampling_params).frequency_penalty
        or p.presence_penalty
        or p.repetition_penalty != 1
        or p.min_new_tokens > len(req.output_ids)
        for req in reqs
    )


def before_forward(_worker: Any, batch: ScheduleBatch | None) -> None:
    if batch is not None and batch.sampling_info is not None:
        pending = (list(batch.reqs), _outputs(batch)) if are_asked_for(batch.reqs) else None
        state_of(batch.sampling_info, _Step).pending = pending


def before_sampling(sampling_info: Any, logits: torch.Tensor) -> None:
    step = state_of(sampling_info, _Step)
    if step.pending:
        apply(logits, *step.pending)
        step.pending = None


def apply(logits: torch.Tensor, reqs: Sequence[Any], outputs: Outputs) -> None:
    """`logits` is [rows, vocabulary], and `reqs` has each row's request."""
    stride, asked = logits.stride(0), [req.sampling_params for req in reqs]
    flat = logits.as_strided((stride * (len(logits) - 1) + logits.shape[1],), (1,))
    factors = [(p.presence_penalty, -p.frequency_penalty, p.repetition_penalty) for p in asked]
    presence, frequency, repetition = send(factors, flat, flat.dtype)[outputs.rows].unbind(1)
    places = torch.add(outputs.tokens, outputs.rows, alpha=stride)
    if any(p.presence_penalty for p in asked):
        flat.scatter_(0, places, flat[places] - presence)
    if any(p.frequency_penalty for p in asked):
        flat.index_add_(0, places, frequency * outputs.counts)
    if any(p.repetition_penalty != 1 for p in asked):
        seen = flat[places]
        flat.scatter_(0, places, torch.where(seen < 0, seen * repetition, seen / repetition))
    stops = [
        (row * stride + token, row, p.min_new_tokens)
        for row, (req, p) in enumerate(zip(reqs, asked, strict=True))
        if p.min_new_tokens > len(req.output_ids)
        for token in _stop_ids(req)
        if token is not None and 0 <= token < logits.shape[1]
    ]
    if stops:
        places, rows, least = send(stops, flat).unbind(1)
        flat.scatter_(
            0, places, flat[places].masked_fill(outputs.lengths[rows] < least, -torch.inf)
        )


def send(values: Any, like: torch.Tensor, dtype: torch.dtype = torch.long) -> torch.Tensor:
    on_host = torch.as_tensor(values, dtype=dtype, device="cpu")
    return (on_host.pin_memory() if like.is_cuda else on_host).to(like.device, non_blocking=True)


def _outputs(batch: ScheduleBatch) -> Outputs:
    """The host may not have a request's newest token yet, which is the pass's last input."""
    is_decode = batch.forward_mode.is_decode()
    ends = np.cumsum([1] * len(batch.reqs) if is_decode else batch.extend_lens)
    starts = [len(req.origin_input_ids) for req in batch.reqs]
    lengths = np.maximum(batch.seq_lens_cpu.numpy() - starts, 0)
    begun = lengths.nonzero()[0]
    earlier = [np.asarray(batch.reqs[row].output_ids[: lengths[row] - 1], int) for row in begun]
    rows = np.concatenate([begun.repeat(lengths[begun] - 1), begun])
    parts = (rows, lengths, ends[begun] - 1, np.concatenate([begun[:0], *earlier]))
    sent = send(np.concatenate(parts), batch.input_ids).split(list(map(len, parts)))
    return Outputs(sent[0], torch.cat([sent[3], batch.input_ids[sent[2]].long()]), 1, sent[1])


def _stop_ids(req: Any) -> set[int | None]:
    ids = {*(req.sampling_params.stop_token_ids or ()), *(req.eos_token_ids or ())}
    if req.tokenizer is not None:
        ids |= {req.tokenizer.eos_token_id, *(req.tokenizer.additional_stop_token_ids or ())}
    return ids

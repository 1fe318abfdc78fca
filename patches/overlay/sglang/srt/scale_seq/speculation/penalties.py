"""Penalties along a chain, for sglang before 1.0.1, which counts only one token of each step."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from sglang.srt.scale_seq.speculation.sequences import Sequences

if TYPE_CHECKING:
    from sglang.srt.managers.schedule_batch import ScheduleBatch


def set_penalties(
    batch: ScheduleBatch, sequences: Sequences, newest: torch.Tensor, drafted: torch.Tensor | None
) -> None:
    """Replace sglang's penalties, with a row for the `newest` position and each `drafted` token."""
    info = batch.sampling_info
    if info.acc_additive_penalties is None:  # no request has any
        return

    def by_request(name: str) -> torch.Tensor:
        values = [getattr(req.sampling_params, name) for req in batch.reqs]
        return _send(values, newest.device, torch.float32)[:, None, None]

    counts = _count(batch, sequences, newest, drafted)
    seen = counts > 0
    additive = -by_request("frequency_penalty") * counts - by_request("presence_penalty") * seen
    if any(req.sampling_params.min_new_tokens for req in batch.reqs):
        is_short = counts.sum(-1, keepdim=True) < by_request("min_new_tokens")
        additive.masked_fill_(is_short & _stop_tokens(batch, newest.device)[:, None], -torch.inf)
    info.acc_additive_penalties = additive.flatten(0, 1)
    if info.acc_scaling_penalties is not None:
        scaling = torch.where(seen, by_request("repetition_penalty"), 1.0)
        info.acc_scaling_penalties = scaling.flatten(0, 1)


def _send(values: list[Any], device: torch.device, dtype: torch.dtype = torch.long) -> torch.Tensor:
    on_host = torch.tensor(values, dtype=dtype, pin_memory=device.type == "cuda")
    return on_host.to(device, non_blocking=True)


def _count(
    batch: ScheduleBatch, sequences: Sequences, newest: torch.Tensor, drafted: torch.Tensor | None
) -> torch.Tensor:
    """How often each token has been generated: [requests, places, vocabulary]."""
    width = 1 if drafted is None else 1 + drafted.shape[1]
    # The host may be one chain behind.
    most = max(len(req.output_ids) for req in batch.reqs) + sequences.chain_tokens
    starts = _send([len(req.origin_input_ids) for req in batch.reqs], newest.device)
    positions = sequences.span(starts, most)
    is_output = positions <= newest[:, None]
    outputs = sequences.tokens[batch.req_pool_indices[:, None], positions * is_output]
    counts = torch.zeros(len(newest), width, batch.sampling_info.vocab_size, device=newest.device)
    counts[:, 0].scatter_add_(1, outputs.long(), is_output.float())
    if drafted is not None:
        counts[:, 1:].scatter_(2, drafted[..., None], 1.0)
    return counts.cumsum_(1)


def _stop_tokens(batch: ScheduleBatch, device: torch.device) -> torch.Tensor:
    """[requests, vocabulary]"""
    vocab_size, places = batch.sampling_info.vocab_size, []
    for index, req in enumerate(batch.reqs):
        ids = {*(req.sampling_params.stop_token_ids or ()), *(req.eos_token_ids or ())}
        if req.tokenizer is not None:
            ids |= {req.tokenizer.eos_token_id, *(req.tokenizer.additional_stop_token_ids or ())}
        places += [index * vocab_size + id_ for id_ in ids - {None} if 0 <= id_ < vocab_size]
    stops = torch.zeros(len(batch.reqs) * vocab_size, dtype=torch.bool, device=device)
    return stops.index_fill_(0, _send(places, device), True).view(-1, vocab_size)

"""Runs one of our models over tokens whose attention a backend has planned already."""

from __future__ import annotations

import torch

from sglang.srt.layers.logits_processor import LogitsMetadata
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.scale_seq.attention.base import RowBackend
from sglang.srt.scale_seq.model.weights import Model


def states_of(
    model: Model,
    backend: RowBackend,
    tokens: torch.Tensor,
    positions: torch.Tensor,
    slots: torch.Tensor,
) -> torch.Tensor:
    """[tokens, hidden]. To the layers, each token is a request that decodes."""
    batch = ForwardBatch(
        forward_mode=ForwardMode.DECODE,
        batch_size=len(tokens),
        input_ids=tokens,
        positions=positions,
        out_cache_loc=slots,
        req_pool_indices=None,
        seq_lens=None,
        seq_lens_sum=None,
    )
    with forward_context(ForwardContext(attn_backend=backend)):
        return model.model(tokens, positions, batch)


def logits_of(model: Model, states: torch.Tensor) -> torch.Tensor:
    """[tokens, vocabulary], in float32 and whole on every rank."""
    metadata = LogitsMetadata(forward_mode=ForwardMode.DECODE)
    return model.logits_processor._get_logits(states, model.lm_head, metadata)

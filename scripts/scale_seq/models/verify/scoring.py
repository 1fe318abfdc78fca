"""A checkpoint's own log-probabilities, on the CPU, with one layer in memory at a time."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import nn
from tqdm import trange
from transformers.models.qwen3 import modeling_qwen3 as qwen3

from scale_seq.models.modeling_qwen3_scale_seq import Qwen3ScaleSeqConfig, RowRotaryEmbedding
from scale_seq.models.rules import checkpoint
from scale_seq.models.source import Source
from scale_seq.models.verify.rounding import Precision, RoundingCache
from scale_seq.models.verify.server import Transcript
from scale_seq.models.verify.weights import Weights

_HEAD_CHUNK_TOKENS = 8192  # of the vocabulary


@torch.no_grad()
def score(
    source: Source, transcript: Transcript, precision: Precision
) -> tuple[torch.Tensor, torch.Tensor]:
    """A value for each of the transcript's scores: in float32, and rounded to `precision`."""
    config, n = _body_config(source), source.config.num_streams
    ids, weights = transcript.token_ids, Weights(source)
    tables = [weights.read(name)[ids].float() for name in checkpoint.table_names(source.config)]
    exact = torch.stack(tables, dim=1).flatten(0, 1)[None]  # [1, tokens * n, hidden]
    rounded = precision.round(exact)
    rotations = RowRotaryEmbedding(config)(exact, torch.arange(len(ids) * n)[None])

    for index in trange(config.num_hidden_layers, desc="Scoring", leave=False, disable=None):
        with torch.device("meta"):
            layer = qwen3.Qwen3DecoderLayer(config, index)
        _load(layer, weights, f"model.layers.{index}")
        inputs = {
            "position_embeddings": rotations,
            "attention_mask": _mask(layer.self_attn.sliding_window, len(ids) * n),
        }
        exact = layer(exact, **inputs)
        if precision.is_exact:
            rounded = exact
        else:
            precision.impose(layer)
            cache = RoundingCache(precision, weights.kv_scales(index))
            rounded = layer(rounded, **inputs, past_key_values=cache)
    del layer

    norm = qwen3.Qwen3RMSNorm(config.hidden_size, config.rms_norm_eps)
    _load(norm, weights, "model.norm")
    exact, rounded = (norm(rows[0, n - 1 :: n]) for rows in (exact, rounded))
    wanted = [(entry.position - 1, entry.token_id) for entry in transcript.scores]
    if source.config.labels:
        head, places = weights.read(checkpoint.SCORE_HEAD).float(), torch.tensor(wanted).unbind(1)
        rounded = precision.round(precision.round(rounded) @ precision.round(head).T)
        return (exact @ head.T)[places], rounded[places]
    head = weights.read(checkpoint.FIRST_TABLE if config.tie_word_embeddings else checkpoint.HEAD)
    return _logprobs(exact, head, wanted, Precision()), _logprobs(rounded, head, wanted, precision)


def _body_config(source: Source) -> Qwen3ScaleSeqConfig:
    unread = ("model_type", "dtype", "torch_dtype")
    fields = {key: value for key, value in source.config.as_fields().items() if key not in unread}
    fields["attn_implementation"] = "sdpa"
    return Qwen3ScaleSeqConfig(**fields)


def _mask(window_rows: int | None, num_rows: int) -> torch.Tensor | None:
    """A layer that gets none is causal."""
    if window_rows is None or num_rows <= window_rows:
        return None
    return torch.ones(1, 1, num_rows, num_rows, dtype=torch.bool).tril_().triu_(1 - window_rows)


def _load(module: nn.Module, weights: Weights, prefix: str) -> None:
    tensors = {name: weights.read(f"{prefix}.{name}").float() for name in module.state_dict()}
    module.eval().load_state_dict(tensors, assign=True)


def _logprobs(
    states: torch.Tensor,
    head: torch.Tensor,
    wanted: Sequence[tuple[int, int]],
    precision: Precision,
) -> torch.Tensor:
    """From states [tokens, hidden], for each (state's index, token id) that is wanted."""
    indices, token_ids = torch.tensor(wanted).unbind(1)
    states, picked, sums = precision.round(states), torch.empty(len(wanted)), []
    for first in range(0, len(head), _HEAD_CHUNK_TOKENS):
        weights = precision.round(head[first : first + _HEAD_CHUNK_TOKENS].float())
        logits = precision.round(states @ weights.T)
        here = (first <= token_ids) & (token_ids < first + len(weights))
        picked[here] = logits[indices[here], token_ids[here] - first]
        sums.append(logits.logsumexp(-1))
    return picked - torch.stack(sums).logsumexp(0)[indices]

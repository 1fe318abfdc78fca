"""A checkpoint's own log-probabilities, with one layer in memory at a time."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import nn
from tqdm import trange
from transformers.models.qwen3 import modeling_qwen3 as qwen3

from scale_seq.models.modeling_qwen3_scale_seq import Qwen3ScaleSeqConfig, RowRotaryEmbedding
from scale_seq.models.rules import checkpoint, kv
from scale_seq.models.source import Source
from scale_seq.models.verify import int4
from scale_seq.models.verify.device import choose_device
from scale_seq.models.verify.report import Cost
from scale_seq.models.verify.rounding import Precision, RoundingCache
from scale_seq.models.verify.server import Transcript
from scale_seq.models.verify.weights import Weights

_HEAD_CHUNK_TOKENS = 8192  # of the vocabulary


class Scores(NamedTuple):
    """A value for each of a transcript's scores."""

    exact: torch.Tensor  # in float32
    rounded: torch.Tensor  # as the server rounds
    cost: Cost | None = None


@torch.no_grad()
def score(source: Source, transcript: Transcript, precision: Precision, context: int) -> Scores:
    """`context` is the server's, in tokens."""
    config, n, weights = _body_config(source), source.config.num_streams, Weights(source)
    texts = [transcript.token_ids]
    if precision.kv_cache_dtype == kv.INT4:
        texts.append(int4.fixed_tokens(config.vocab_size, n))
    device, ids = choose_device(config, n * max(map(len, texts))), sum(texts, [])
    tables = [weights.read(name)[ids].float() for name in checkpoint.table_names(source.config)]
    rows = torch.stack(tables, dim=1).flatten(0, 1)[None].to(device)  # [1, tokens * n, hidden]
    exact, *fixed = rows.split([n * len(text) for text in texts], dim=1)
    rounded, rope = precision.round(exact), RowRotaryEmbedding(config).to(device)

    def rotations(rows: torch.Tensor) -> Any:
        return rope(rows, torch.arange(rows.shape[1], device=device)[None])

    def run(layer: qwen3.Qwen3DecoderLayer, rows: torch.Tensor, cache: Any = None) -> Any:
        mask = _mask(layer.self_attn.sliding_window, rows)
        return layer(rows, mask, past_key_values=cache, position_embeddings=rotations(rows))

    for index in trange(config.num_hidden_layers, desc="Scoring", leave=False, disable=None):
        with torch.device("meta"):
            layer = qwen3.Qwen3DecoderLayer(config, index)
        _load(layer, weights, f"model.layers.{index}", device)
        exact = run(layer, exact)
        if precision.is_exact:
            rounded = exact
            continue
        precision.impose(layer)
        cache: Any = RoundingCache(precision, weights.kv_scales(index))
        if fixed:
            cache = int4.Int4Cache(layer, fixed[0], rotations(fixed[0]), n * rope.inv_freq, context)
            fixed = [run(layer, fixed[0])]
        rounded = run(layer, rounded, cache)
    del layer

    norm = qwen3.Qwen3RMSNorm(config.hidden_size, config.rms_norm_eps)
    _load(norm, weights, "model.norm", torch.device("cpu"))
    exact, rounded = (norm(rows[0, n - 1 :: n].cpu()) for rows in (exact, rounded))
    wanted = torch.tensor([(entry.position - 1, entry.token_id) for entry in transcript.scores])
    if source.config.labels:
        head, places = weights.read(checkpoint.SCORE_HEAD).float(), wanted.unbind(1)
        rounded = precision.round(precision.round(rounded) @ precision.round(head).T)
        return Scores((exact @ head.T)[places], rounded[places])
    head = weights.read(checkpoint.FIRST_TABLE if config.tie_word_embeddings else checkpoint.HEAD)
    return _through_head(exact.to(device), rounded.to(device), head, wanted.to(device), precision)


def _body_config(source: Source) -> Qwen3ScaleSeqConfig:
    unread = ("model_type", "dtype", "torch_dtype")
    fields = {key: value for key, value in source.config.as_fields().items() if key not in unread}
    fields["attn_implementation"] = "sdpa"
    return Qwen3ScaleSeqConfig(**fields)


def _mask(window_rows: int | None, rows: torch.Tensor) -> torch.Tensor | None:
    """A layer that gets none is causal."""
    if window_rows is None or (count := rows.shape[1]) <= window_rows:
        return None
    return rows.new_ones(1, 1, count, count, dtype=torch.bool).tril_().triu_(1 - window_rows)


def _load(module: nn.Module, weights: Weights, prefix: str, device: torch.device) -> None:
    names = module.state_dict()
    tensors = {name: weights.read(f"{prefix}.{name}").to(device).float() for name in names}
    module.eval().load_state_dict(tensors, assign=True)


def _through_head(
    exact: torch.Tensor,  # [tokens, hidden]
    rounded: torch.Tensor,
    head: torch.Tensor,
    wanted: torch.Tensor,  # pairs of a state's index and a token id
    precision: Precision,
) -> Scores:
    """The vocabulary goes through in chunks. The first dimension below is exact, then rounded."""
    (indices, token_ids), rounded = wanted.unbind(1), precision.round(rounded)
    picked, sums, excesses, peaks, tops = exact.new_empty(2, len(wanted)), [], [], [], []
    for first in range(0, len(head), _HEAD_CHUNK_TOKENS):
        weights = head[first : first + _HEAD_CHUNK_TOKENS].to(exact.device).float()
        logits = torch.stack(
            [exact @ weights.T, precision.round(rounded @ precision.round(weights).T)]
        )
        here = (first <= token_ids) & (token_ids < first + len(weights))
        picked[:, here] = logits[:, indices[here], token_ids[here] - first]
        sums.append(logits.logsumexp(-1))
        excesses.append((logits[0].softmax(-1) * (logits[0] - logits[1])).sum(-1))
        peaks.append(logits.amax(-1))
        tops.append(first + logits.argmax(-1))
    whole, shares = torch.stack(sums).logsumexp(0), torch.stack(sums)[:, 0].softmax(0)
    divergences = (shares * torch.stack(excesses)).sum(0) - whole[0] + whole[1]
    top = torch.stack(tops).gather(0, torch.stack(peaks).argmax(0, keepdim=True))[0]
    cost = Cost(divergences.mean().item(), (top[0] == top[1]).float().mean().item())
    is_quantised = precision.quantization or precision.kv_cache_dtype
    exact, rounded = (picked - whole[:, indices]).cpu()
    return Scores(exact, rounded, cost if is_quantised else None)

"""Score one conversation on the server and on the checkpoint, and judge the gaps."""

from __future__ import annotations

import json
import math
from dataclasses import asdict
from typing import Any

import torch

from scale_seq.errors import ToolError
from scale_seq.models.rules import checkpoint
from scale_seq.models.source import open_source
from scale_seq.models.verify.report import Gap, Phase, Report
from scale_seq.models.verify.rounding import Precision
from scale_seq.models.verify.scoring import score
from scale_seq.models.verify.server import Score, Server
from scale_seq.models.verify.weights import Weights

_FLOAT32_TOLERANCE = Gap(mean=2e-4, worst=2e-3)
# How far rounding moves a score depends on the weights, by a factor of ten between checkpoints. So
# it is measured, and the server may be this many times as far off: it rounds at other places.
_MARGIN = Gap(mean=3, worst=4)
_COARSE_GAP = 0.5


def compare(model: str, server: Server, num_tokens: int, seed: int) -> Report:
    info = server.info
    overrides = json.loads(info.get("json_model_override_args") or "{}")
    source = open_source(model, adapt=lambda fields: checkpoint.with_overrides(fields, overrides))
    if source.config.stored_quantization:  # a GPU rounds the inputs of its FP8 layers
        rounds_inputs = info.get("device") != "cpu" and Weights(source).has_fp8
        info = {**info, "quantization": "fp8" if rounds_inputs else None}
    precision = Precision.of_server(info)
    report = Report(model, server.url, source.config.num_streams, asdict(precision))
    served_streams = server.info.get("scale_seq_streams") or source.config.num_streams
    if served_streams != source.config.num_streams:
        report.difference = f"the server's model has n={served_streams}."
        return report

    vocab_size, labels = source.config.vocab_size, source.config.labels
    if labels:
        unpadded = set(range(vocab_size)) - {source.fields.get("pad_token_id")}
        transcript = server.classify(num_tokens, sorted(unpadded), seed)
    else:
        transcript = server.converse(num_tokens, vocab_size, seed)
    largest_id = max(entry.token_id for entry in transcript.scores)
    if labels and largest_id + 1 != len(labels):
        report.difference = f"the server's model has {largest_id + 1} labels."
        return report
    if largest_id >= vocab_size:
        report.difference = f"the server has a token {largest_id}, beyond the checkpoint's last."
        return report

    context = info.get("context_length") or source.config.context_tokens
    exact, rounded, report.cost = score(source, transcript, precision, context)
    if not (exact.isfinite().all() and rounded.isfinite().all()):
        raise ToolError(f"{model} gives scores that are not numbers. Check its weights for NaN.")
    served = torch.tensor([entry.logprob for entry in transcript.scores])
    noise = [phase.gap for phase in _phases(transcript.scores, rounded - exact).values()]
    report.tolerance = Gap(
        max(_FLOAT32_TOLERANCE.mean, *(_MARGIN.mean * gap.mean for gap in noise)),
        max(_FLOAT32_TOLERANCE.worst, *(_MARGIN.worst * gap.worst for gap in noise)),
    )
    report.phases = _phases(transcript.scores, served - exact)
    report.num_reused_tokens = transcript.num_reused_tokens
    report.notes = _notes(server.info, transcript.num_reused_tokens)
    if report.tolerance.mean > _COARSE_GAP:
        report.notes.append("This precision moves the scores so far that only gross faults show.")
    if len(transcript.token_ids) < num_tokens:
        report.notes.append(f"The server has room for only {len(transcript.token_ids)} tokens.")
    window = source.config.window
    enough = 2 * window.reach(source.config.num_streams) if window else 0
    if len(transcript.token_ids) < enough:
        report.notes.append(
            f"The prefill fits the sliding window, so that needs --tokens {enough} to be checked."
        )
    return report


def _phases(scores: list[Score], differences: torch.Tensor) -> dict[str, Phase]:
    gaps = differences.abs().nan_to_num(math.inf, math.inf)
    phases = {}
    for name in dict.fromkeys(entry.phase for entry in scores):
        own = gaps[torch.tensor([entry.phase == name for entry in scores])]
        phases[name] = Phase(len(own), Gap(own.mean().item(), own.max().item()))
    return phases


def _notes(info: dict[str, Any], num_reused_tokens: int) -> list[str]:
    notes = []
    if not num_reused_tokens:
        why = "its prefix cache is off" if info.get("disable_radix_cache") else "it kept none"
        notes.append(f"The server reused no prefix ({why}), so reuse has not been checked.")
    if (overrides := info.get("json_model_override_args")) not in (None, "", "{}"):
        notes.append(f"The server overrides its config with {overrides}, and so did the check.")
    if (info.get("dp_size") or 1) > 1:
        notes.append(f"One of the server's {info['dp_size']} data-parallel ranks answered.")
    return notes

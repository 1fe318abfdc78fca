"""Digests of all that a page's KV depends on, apart from its tokens. Every rank must call these."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import torch

from sglang.srt.scale_seq.compat.release import RELEASE
from sglang.srt.scale_seq.int4.calibration import calibration_of
from sglang.srt.scale_seq.ranks import from_each_rank

if TYPE_CHECKING:
    from sglang.srt.model_executor.model_runner import ModelRunner

_PIECE_BYTES = 32 * 2**20
_THREADS = 8
_PROVENANCE = ("_name_or_path", "transformers_version")


def of_model(runner: ModelRunner) -> str:
    """From the weights as they are in memory, so neither a path nor a file's date matters."""
    config, args = runner.model_config.hf_config.to_dict(), runner.server_args
    settings = {
        "config": {name: value for name, value in config.items() if name not in _PROVENANCE},
        "dtypes": [runner.dtype, runner.kv_cache_dtype],
        "page_size": runner.page_size,
        "exact_bits_of": args.enable_deterministic_inference and args.attention_backend,
        "release": RELEASE,
    }
    scales = (layer.self_attn.attn.kv_scales for layer in runner.model.model.layers)
    tensors = [*runner.model.parameters(), *(s for s in scales if s is not None)]
    if calibration := calibration_of(runner):
        calibration.settle()
        tensors += [calibration.means, calibration.matrices]
    return _digest(settings, tensors)


def of_adapter(adapter: dict[str, Iterable[torch.Tensor]]) -> str:
    names = sorted(adapter)
    return _digest(names, [tensor for name in names for tensor in adapter[name]])


def _digest(settings: Any, tensors: Iterable[torch.Tensor]) -> str:
    """One rank's KV depends on every rank's share of the weights."""
    pieces = [piece for tensor in tensors for piece in _pieces(tensor.detach())]
    with ThreadPoolExecutor(_THREADS) as threads:
        own = list(threads.map(_describe, pieces))
    text = json.dumps([settings, from_each_rank(own)], sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()


def _pieces(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Views, small enough to copy to the host several at a time."""
    rows = torch.atleast_2d(tensor).flatten(0, -2)
    row_bytes = max(rows.shape[1] * rows.itemsize, 1)
    pieces: tuple[torch.Tensor, ...] = rows.split(max(_PIECE_BYTES // row_bytes, 1))
    return pieces


def _describe(piece: torch.Tensor) -> str:
    content = piece.cpu().flatten().contiguous().view(torch.uint8).numpy().data
    return f"{piece.dtype} {list(piece.shape)} {hashlib.sha256(content).hexdigest()}"

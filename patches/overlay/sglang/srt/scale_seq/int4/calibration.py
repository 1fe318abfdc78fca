"""Each layer's basis, from one pass over fixed tokens that touches no pool.

Cached KV is in the basis of its time. So new weights get their own only once the caches have been
flushed, just before the next request. Every rank does that at the same point.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.functional import scaled_dot_product_attention

from sglang.srt.scale_seq.int4 import fitting
from sglang.srt.scale_seq.int4.packing import hadamard
from sglang.srt.scale_seq.model.passes import states_of

if TYPE_CHECKING:
    from sglang.srt.layers.radix_attention import RadixAttention
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.scale_seq.model.layer import RowAttention

logger = logging.getLogger(__name__)


class Calibration:
    """Its tensors change in place, since graphs read them. A release of memory leaves them."""

    def __init__(self, runner: ModelRunner) -> None:
        self._runner, config = runner, runner.model_config
        heads, head_dim = config.get_num_kv_heads(runner.server_args.tp_size), config.head_dim
        self.means = torch.zeros(config.num_hidden_layers, heads, head_dim, device=runner.device)
        # For each KV head's queries, for its keys, and last the one for all values.
        self.matrices = self.means.new_empty(
            (len(self.means), 2 * heads + 1, head_dim, head_dim),
            dtype=torch.float32 if runner.device == "cpu" else torch.float16,
        )
        self.matrices[:, -1] = hadamard(head_dim)
        self.caches_are_empty, self._num_changes = True, 0  # of the weights
        self._calibrate()

    def settle(self) -> None:
        """Call it before any KV is computed or fetched."""
        num_changes = self._runner.scale_seq_state.num_changes
        if self.caches_are_empty and self._num_changes != num_changes:
            self._calibrate()
            self._num_changes = num_changes
        self.caches_are_empty = False

    @torch.no_grad()
    def _calibrate(self) -> None:
        runner, config, start = self._runner, self._runner.model_config, time.monotonic()
        if adapters := getattr(runner, "lora_manager", None):
            adapters.prepare_chains([None], 1)
        tokens = fitting.fixed_tokens(config.vocab_size, config.rows_per_token)
        ids = torch.tensor(tokens, device=runner.device)
        observer: Any = _Observer(runner, self._keep)
        positions = torch.arange(len(ids), device=ids.device)
        states_of(runner.model, observer, ids, positions, torch.zeros_like(ids))  # padding's slot
        logger.info("Hidden Decoding: calibrated 4-bit KV (%.1f s).", time.monotonic() - start)

    def _keep(self, layer_id: int, basis: fitting.Basis) -> None:
        self.means[layer_id] = basis.mean
        self.matrices[layer_id, :-1] = torch.cat([basis.for_queries, basis.for_keys])


class _Observer:
    """Stands in for the attention backend, over one sequence."""

    def __init__(self, runner: ModelRunner, keep: Callable[[int, fitting.Basis], None]) -> None:
        self.config, self.keep = runner.model_config, keep
        self.frequencies = runner.model.model.rotations.frequencies * self.config.rows_per_token

    def store(
        self, layer: RowAttention, qkv: torch.Tensor, rotations: torch.Tensor, _: Any
    ) -> torch.Tensor:
        q, k, _ = self.heads = layer.rotated(qkv, rotations)
        self.keep(layer.attn.layer_id, fitting.fit(q, k, self.frequencies, self.config.context_len))
        return q

    def forward(
        self, q: torch.Tensor, k: None, v: None, layer: RadixAttention, *_: Any, **__: Any
    ) -> torch.Tensor:
        window, num_rows = self.config.row_window, len(self.heads[0])
        visible = q.new_ones(num_rows, num_rows, dtype=torch.bool).tril_()
        if window and layer.layer_id in window.layers:
            visible.triu_(1 - window.rows)
        queries, keys, values = (x.transpose(0, 1)[None] for x in self.heads)
        attended = scaled_dot_product_attention(queries, keys, values, visible, enable_gqa=True)
        return attended[0].transpose(0, 1).contiguous()


def calibration_of(runner: ModelRunner) -> Calibration | None:
    """None with any other pool."""
    return getattr(runner, "scale_seq_calibration", None)


def note_flush(proceed: Callable[[], bool], scheduler: Scheduler) -> bool:
    is_flushed = proceed()
    if is_flushed and (calibration := calibration_of(scheduler.tp_worker.model_runner)):
        calibration.caches_are_empty = True
    return is_flushed


def settle(scheduler: Scheduler) -> None:
    if calibration := calibration_of(scheduler.tp_worker.model_runner):
        calibration.settle()

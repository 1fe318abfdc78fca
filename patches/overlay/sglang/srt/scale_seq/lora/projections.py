"""Takes the place of a layer's `Projections`, and adds each row's adapter to its GEMMs."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import nn
from torch.nn.functional import silu

from sglang.srt.distributed import tensor_model_parallel_all_reduce
from sglang.srt.runtime_context import get_exec, get_parallel
from sglang.srt.scale_seq.kernels import lora as kernels
from sglang.srt.scale_seq.kernels.lora import LoraSlots
from sglang.srt.scale_seq.kernels.norm import norm_rows
from sglang.srt.scale_seq.lora.pool import BASE, Pool
from sglang.srt.scale_seq.model.projections import Residual

if TYPE_CHECKING:
    from sglang.srt.layers.layernorm import RMSNorm
    from sglang.srt.layers.linear import LinearBase
    from sglang.srt.scale_seq.model.layer import RowLayer


class AdaptedProjections(nn.Module):
    def __init__(self, layer: RowLayer, index: int, pool: Pool) -> None:
        super().__init__()
        self.plain, self.pool = layer.project, pool
        self.is_split = get_parallel().tp_size > 1
        self.batch_invariant = get_exec().deterministic.enable_deterministic_inference
        attention = layer.self_attn
        linears = {"qkv_proj": attention.qkv_proj, "o_proj": attention.o_proj, **layer.mlp}
        self.slots: dict[LinearBase, LoraSlots] = {}
        for fused in pool.targets:
            is_narrowed = layer.is_last and fused != "qkv_proj"
            rows_per_token = 1 if is_narrowed else attention.num_streams
            self.slots[linears[fused]] = pool.slots(
                fused, index, rows_per_token, self.batch_invariant
            )

    def normed(self, residual: Residual, norm: RMSNorm, linear: LinearBase) -> torch.Tensor:
        if (adapters := self._slots_of(linear)) is None:
            return self.plain.normed(residual, norm, linear)
        low = _shrink(_norm(residual.rows, norm), adapters)
        return _expand(self.plain.normed(residual, norm, linear), low, adapters)

    def gated(self, residual: Residual, norm: RMSNorm, linear: LinearBase) -> torch.Tensor:
        if (adapters := self._slots_of(linear)) is None:
            return self.plain.gated(residual, norm, linear)
        low = _shrink(_norm(residual.rows, norm), adapters)
        return _expand(self.plain.normed(residual, norm, linear), low, adapters, gated=True)

    def added(self, rows: torch.Tensor, inputs: torch.Tensor, linear: LinearBase) -> Residual:
        if (adapters := self._slots_of(linear)) is None:
            return self.plain.added(rows, inputs, linear)
        low = _shrink(inputs, adapters)
        if not self.is_split:
            return Residual(_expand(self.plain.added(rows, inputs, linear).rows, low, adapters))
        share = _expand(linear(inputs, skip_all_reduce=True)[0], low, adapters)  # one sum for both
        return Residual(rows.add_(tensor_model_parallel_all_reduce(share)))

    def _slots_of(self, linear: LinearBase) -> LoraSlots | None:
        """The gate rounds otherwise here, so deterministic mode always comes this way."""
        return self.slots.get(linear) if self.pool.in_use or self.batch_invariant else None


def _norm(rows: torch.Tensor, norm: RMSNorm) -> torch.Tensor:
    return norm_rows(rows, norm.weight, norm.variance_epsilon) if rows.is_cuda else norm(rows)


def _shrink(inputs: torch.Tensor, adapters: LoraSlots) -> torch.Tensor:
    if inputs.is_cuda:
        return kernels.shrink(inputs, adapters)
    low = inputs.new_zeros(len(inputs), *adapters.a.shape[1:3])  # [rows, parts, rank]
    for slot, rows in _rows_by_slot(adapters, len(inputs)).items():
        low[rows] = torch.einsum("ni,pri->npr", inputs[rows], adapters.a[slot])
    return low


def _expand(
    base: torch.Tensor, low: torch.Tensor, adapters: LoraSlots, gated: bool = False
) -> torch.Tensor:
    if base.is_cuda:
        return kernels.expand(base, low, adapters, gated)
    for slot, rows in _rows_by_slot(adapters, len(base)).items():
        parts = zip(low[rows].unbind(1), adapters.b[slot].split(adapters.widths, 1), strict=True)
        base[rows] += torch.cat([x @ b for x, b in parts], 1)
    if not gated:
        return base
    gate, up = base.chunk(2, 1)
    return silu(gate) * up


def _rows_by_slot(adapters: LoraSlots, num_rows: int) -> dict[int, torch.Tensor]:
    token_slots = adapters.token_slots[: num_rows // adapters.rows_per_token]
    row_slots = token_slots.repeat_interleave(adapters.rows_per_token)
    return {slot: row_slots == slot for slot in set(token_slots.tolist()) - {BASE}}

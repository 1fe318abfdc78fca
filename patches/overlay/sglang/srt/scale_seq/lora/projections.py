"""Takes the place of a layer's `Projections`, and adds each row's adapter to its products."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import nn
from torch.nn.functional import silu

from sglang.srt.distributed import tensor_model_parallel_all_reduce
from sglang.srt.runtime_context import get_exec, get_parallel
from sglang.srt.scale_seq.kernels import low_rank
from sglang.srt.scale_seq.kernels.low_rank import Bank
from sglang.srt.scale_seq.kernels.norm import norm_rows
from sglang.srt.scale_seq.lora.pool import BASE, Pool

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
        self.banks: dict[LinearBase, Bank] = {}
        for fused in pool.targets:
            is_narrowed = layer.is_last and fused != "qkv_proj"
            rows_per_token = 1 if is_narrowed else attention.num_streams
            self.banks[linears[fused]] = pool.bank(
                fused, index, rows_per_token, self.batch_invariant
            )

    def normed(self, rows: torch.Tensor, norm: RMSNorm, linear: LinearBase) -> torch.Tensor:
        if (bank := self._bank(linear)) is None:
            return self.plain.normed(rows, norm, linear)
        low = _shrink(_norm(rows, norm), bank)
        return _expand(self.plain.normed(rows, norm, linear), low, bank)

    def gated(self, rows: torch.Tensor, norm: RMSNorm, linear: LinearBase) -> torch.Tensor:
        if (bank := self._bank(linear)) is None:
            return self.plain.gated(rows, norm, linear)
        low = _shrink(_norm(rows, norm), bank)
        return _expand(self.plain.normed(rows, norm, linear), low, bank, gated=True)

    def added(self, rows: torch.Tensor, inputs: torch.Tensor, linear: LinearBase) -> torch.Tensor:
        if (bank := self._bank(linear)) is None:
            return self.plain.added(rows, inputs, linear)
        low = _shrink(inputs, bank)
        if not self.is_split:
            return _expand(self.plain.added(rows, inputs, linear), low, bank)
        share = _expand(linear(inputs, skip_all_reduce=True)[0], low, bank)  # one sum for both
        return rows.add_(tensor_model_parallel_all_reduce(share))

    def _bank(self, linear: LinearBase) -> Bank | None:
        """The gate rounds otherwise here, so deterministic mode always comes this way."""
        return self.banks.get(linear) if self.pool.in_use or self.batch_invariant else None


def _norm(rows: torch.Tensor, norm: RMSNorm) -> torch.Tensor:
    return norm_rows(rows, norm.weight, norm.variance_epsilon) if rows.is_cuda else norm(rows)


def _shrink(inputs: torch.Tensor, bank: Bank) -> torch.Tensor:
    if inputs.is_cuda:
        return low_rank.shrink(inputs, bank)
    low = inputs.new_zeros(len(inputs), *bank.a.shape[1:3])  # [rows, parts, rank]
    for slot, rows in _rows_by_slot(bank, len(inputs)).items():
        low[rows] = torch.einsum("ni,pri->npr", inputs[rows], bank.a[slot])
    return low


def _expand(base: torch.Tensor, low: torch.Tensor, bank: Bank, gated: bool = False) -> torch.Tensor:
    if base.is_cuda:
        return low_rank.expand(base, low, bank, gated)
    for slot, rows in _rows_by_slot(bank, len(base)).items():
        parts = zip(low[rows].unbind(1), bank.b[slot].split(bank.widths, 1), strict=True)
        base[rows] += torch.cat([x @ b for x, b in parts], 1)
    if not gated:
        return base
    gate, up = base.chunk(2, 1)
    return silu(gate) * up


def _rows_by_slot(bank: Bank, num_rows: int) -> dict[int, torch.Tensor]:
    token_slots = bank.token_slots[: num_rows // bank.rows_per_token]
    row_slots = token_slots.repeat_interleave(bank.rows_per_token)
    return {slot: row_slots == slot for slot in set(token_slots.tolist()) - {BASE}}

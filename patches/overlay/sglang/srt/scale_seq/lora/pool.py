"""The adapters that are on the device, and which of them each token of the batch has."""

from __future__ import annotations

from collections.abc import Collection

import torch

from sglang.srt.scale_seq.kernels.lora import RANK_STEP, LoraSlots
from sglang.srt.scale_seq.lora.adapter import Adapter
from sglang.srt.scale_seq.model.layout import Layout

BASE = -1  # the slot of a token without an adapter
_MOST_TOKENS = 1 << 17  # in a pass. The budgets allow a chunk and a batch half of this.


class Pool:
    """Its tensors never move, so that graphs can read them, and are no weights of the model."""

    def __init__(
        self,
        layout: Layout,
        targets: Collection[str],
        num_slots: int,
        max_rank: int,
        dtype: torch.dtype,
        device: str,
    ) -> None:
        self.layout, self.targets, self.max_rank = layout, set(targets), max_rank
        self.max_loras_per_batch = self.max_device_loras = num_slots  # for sglang's metrics
        self.in_use = False  # whether the pass that comes next needs the adapters' GEMMs
        self._routed: list[int] = []
        rank, size = -(-max_rank // RANK_STEP) * RANK_STEP, (layout.num_layers, num_slots)
        self._a, self._b, self._ranks = {}, {}, {}
        with torch.device(device):
            self._token_slots = torch.full((_MOST_TOKENS,), BASE, dtype=torch.int32)
            for fused in sorted(targets):
                widths, in_size = layout.widths(fused), layout.inputs[fused].size
                self._a[fused] = torch.zeros(*size, len(widths), rank, in_size, dtype=dtype)
                self._b[fused] = torch.zeros(*size, rank, sum(widths), dtype=dtype)
                self._ranks[fused] = torch.zeros(num_slots, dtype=torch.int32)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self._a.values(), *self._b.values()))

    def slots(
        self, fused: str, layer: int, rows_per_token: int, batch_invariant: bool
    ) -> LoraSlots:
        return LoraSlots(
            self._a[fused][layer],
            self._b[fused][layer],
            self._ranks[fused],
            self.layout.widths(fused),
            self._token_slots,
            rows_per_token,
            batch_invariant,
        )

    def fill(self, slot: int, adapter: Adapter) -> None:
        for fused in self.targets:
            a, b, factors = self._a[fused][:, slot], self._b[fused][:, slot], adapter.get(fused)
            a.zero_()
            b.zero_()
            self._ranks[fused][slot] = factors.rank if factors else 0
            if factors:
                a[:, :, : factors.rank].copy_(factors.a)
                b[:, : factors.rank].copy_(factors.b)

    def route(self, token_slots: list[int]) -> None:
        """The tokens that pad a graph get no adapter. The host does not wait for the copy."""
        if token_slots != self._routed:
            padded = token_slots + [BASE] * (len(self._routed) - len(token_slots))
            pinned = self._token_slots.is_cuda
            source = torch.tensor(padded, dtype=torch.int32, device="cpu", pin_memory=pinned)
            self._token_slots[: len(padded)].copy_(source, non_blocking=True)
            self._routed = token_slots

"""The draft in a server."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import torch

from sglang.srt.scale_seq.kernels.rotate_and_store import rotate_and_store
from sglang.srt.scale_seq.speculation.drafts.eagle3.network import Network
from sglang.srt.scale_seq.speculation.drafts.files import DraftFiles
from sglang.srt.scale_seq.speculation.drafts.model import ModelDraft
from sglang.srt.scale_seq.speculation.sequences import Sequences
from sglang.srt.scale_seq.states.taps import tap

if TYPE_CHECKING:
    from sglang.srt.model_executor.model_runner import ModelRunner


class Eagle3Draft(ModelDraft):
    token_cost = 0.08
    lead = 1

    def __init__(self, files: DraftFiles, runner: ModelRunner, chain_tokens: int) -> None:
        super().__init__(files, runner)
        assert files.eagle is not None
        self.redone = chain_tokens  # these were drafted from its own states, not the target's
        self.window = files.eagle.window
        self.network = Network(files.eagle, files.tensors(), runner.device, runner.dtype)

    def allocate(self, sequences: Sequences) -> None:
        super().allocate(sequences)
        self.tapped = tap(self.runner, self.network.layout.tapped_layers)

    def pool_tensors(self) -> list[torch.Tensor]:
        return [*super().pool_tensors(), self.tapped]

    def forget(self, slots: torch.Tensor) -> None:
        super().forget(slots)
        self.tapped.index_fill_(0, slots.long(), 0)

    def run(
        self,
        tokens: torch.Tensor,
        positions: torch.Tensor,
        slots: torch.Tensor,
        previous: torch.Tensor | None,
    ) -> torch.Tensor:
        states = self.network.read(self.tapped[slots]) if previous is None else previous
        rows = self.runner.model.model.embed_tokens(tokens)
        embedded = rows[:: self.runner.model_config.rows_per_token]
        attend = functools.partial(self._attend, self.network.rotations(positions), slots)
        return self.network.layer(states, embedded, attend)

    def choose(self, states: torch.Tensor) -> torch.Tensor:
        return self.network.target_ids[self.network.logits(states).argmax(-1)]

    def _attend(
        self, rotations: torch.Tensor, slots: torch.Tensor, heads: torch.Tensor
    ) -> torch.Tensor:
        network, (keys, values) = self.network, self.pool.get_kv_buffer(0)
        if heads.is_cuda:
            norms = (network.weights.get("q_norm"), network.weights.get("k_norm"))
            eps, cache = network.layout.layer.rms_norm_eps, (keys[:, None], values[:, None])
            q = rotate_and_store(heads, norms, eps, rotations, cache, slots, heads.dtype)
        else:
            q, keys[slots], values[slots] = network.rotated(heads, rotations)
        out, pages = torch.empty_like(q), (-1, self.runner.page_size, *keys.shape[1:])
        self.backend.attend(q, (keys.view(pages), values.view(pages)), out)
        return out

"""STANDALONE: a small plain Qwen3, which is our own model with one row a token."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang.srt.models.qwen3_scale_seq import Qwen3ScaleSeqForCausalLM
from sglang.srt.scale_seq.model.passes import logits_of, states_of
from sglang.srt.scale_seq.speculation.drafts.files import DraftFiles
from sglang.srt.scale_seq.speculation.drafts.model import ModelDraft

if TYPE_CHECKING:
    from sglang.srt.model_executor.model_runner import ModelRunner


class StandaloneDraft(ModelDraft):
    token_cost = 0.25
    lead = 0
    redone = 2  # the newest token, and a chain's last, which the draft never read

    def __init__(self, files: DraftFiles, runner: ModelRunner) -> None:
        super().__init__(files, runner)
        with set_default_torch_dtype(runner.dtype), torch.device(runner.device):
            self.model = Qwen3ScaleSeqForCausalLM(files.config).eval()
        self.model.load_weights(iter(files.tensors().items()))

    def run(
        self,
        tokens: torch.Tensor,
        positions: torch.Tensor,
        slots: torch.Tensor,
        previous: torch.Tensor | None,
    ) -> torch.Tensor:
        return states_of(self.model, self.backend, tokens, positions, slots)

    def choose(self, states: torch.Tensor) -> torch.Tensor:
        return logits_of(self.model, states).argmax(-1)

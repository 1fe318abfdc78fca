"""The draft learns the model's distributions, at each place of a chain."""

from __future__ import annotations

import copy
from pathlib import Path
from typing import Any

import torch

from scale_seq.drafts.ranks import Ranks
from scale_seq.drafts.samples import Batch
from scale_seq.drafts.target import Target, Teacher
from scale_seq.drafts.unrolling import accepted_lengths, unroll
from sglang.srt.scale_seq.speculation.drafts.eagle3.formats import Layout, Tensors
from sglang.srt.scale_seq.speculation.drafts.eagle3.network import Network

# The draft proposes only its likeliest token, so the model's likeliest ones should weigh more.
_TEMPERATURE = 0.7
_MATRIX_RATE, _NORM_RATE = 0.01, 0.003
_HEAD_RATE = 0.005  # of its weights' size
_GIVEN_SLOWER = 0.25  # for a draft that has been trained elsewhere
_WARM_UP_STEPS = 20
_DECAY = 0.5  # the last share of the time, in which the rates fall to nothing


class Trainer:
    def __init__(
        self, layout: Layout, tensors: Tensors, target: Target, ranks: Ranks, is_given: bool
    ) -> None:
        self._ranks, self.num_steps, self._steps_here = ranks, 0, 0
        self.network = Network(layout, tensors, ranks.device, torch.float32)
        self._dtype = torch.bfloat16 if ranks.on_gpu else torch.float32
        self._table = target.table().to(ranks.device, self._dtype)
        self._teacher = Teacher(target, self.network.target_ids, _TEMPERATURE, self._dtype)
        self._weights = weights = self.network.weights
        head = weights["lm_head"]
        matrices = [each for each in weights.values() if each.ndim == 2 and each is not head]
        others = [
            {"params": [each for each in weights.values() if each.ndim == 1], "lr": _NORM_RATE},
            {"params": [head], "lr": _HEAD_RATE * head.std().item()},
        ]
        self._optimisers: list[torch.optim.Optimizer] = [
            torch.optim.Muon(matrices, lr=_MATRIX_RATE, weight_decay=0.05),
            torch.optim.AdamW(others, betas=(0.9, 0.98), weight_decay=0, fused=True),
        ]
        for group in self._groups():
            group["peak"] = group["lr"] * (_GIVEN_SLOWER if is_given else 1)

    def step(self, batch: Batch, progress: float) -> None:
        """`progress` is the share of the time that has passed."""
        self.num_steps, self._steps_here = self.num_steps + 1, self._steps_here + 1
        for group in self._groups():
            rise = min(self._steps_here / _WARM_UP_STEPS, 1)
            group["lr"] = group["peak"] * min(rise, max(1 - progress, 0.01) / _DECAY)
        network = self._rounded(with_gradients=True)
        final_states = batch.tapped[:, 1:, -1].flatten(0, 1)[batch.answer_rows]
        wanted = self._teacher(final_states.to(self._dtype))
        logits = list(unroll(network, self._table, batch))
        # The cross-entropy's gradient. Autograd would keep several more tensors of this size.
        errors = [each.detach().softmax(-1).sub_(wanted) for each in logits]
        with torch.autograd.set_multithreading_enabled(False):  # this thread has the CUDA context
            torch.autograd.backward(logits, errors)
        gradients: list[Any] = [network.weights[name].grad for name in self._weights]
        self._ranks.add_up(gradients)
        for weight, gradient in zip(self._weights.values(), gradients, strict=True):
            weight.grad = gradient.float()
        for optimiser in self._optimisers:
            optimiser.step()
            optimiser.zero_grad()

    @torch.no_grad()
    def accepted(self, batch: Batch) -> list[int]:
        """The drafted tokens that would stand in each step, if the answers are greedy."""
        network = self._rounded(with_gradients=False)
        best = [logits.argmax(-1) for logits in unroll(network, self._table, batch)]
        return accepted_lengths(network.target_ids[torch.stack(best)], batch)

    def tensors(self) -> Tensors:
        return self.network.tensors(torch.bfloat16)

    def save(self, file: Path) -> None:
        optimisers = [optimiser.state_dict() for optimiser in self._optimisers]
        state = {"tensors": self.network.tensors(torch.float32), "optimisers": optimisers}
        torch.save(state | {"steps": self.num_steps}, file)

    def resume(self, state: dict[str, Any]) -> None:
        """With what `save` wrote, whose tensors it was made from."""
        self.num_steps = state["steps"]
        for optimiser, saved in zip(self._optimisers, state["optimisers"], strict=True):
            optimiser.load_state_dict(saved)

    def _rounded(self, with_gradients: bool) -> Network:
        """It computes as a server does. The optimisers keep float32."""
        network = copy.copy(self.network)
        network.weights = {
            name: weight.to(self._dtype).detach().requires_grad_(with_gradients)
            for name, weight in self._weights.items()
        }
        return network

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimiser in self._optimisers for group in optimiser.param_groups]

"""One decode step of a fixed width: draft a chain, and take the target's logits along it.

A chain of D tokens is D * n causal rows, so the target sees a decode step with more queries. The
draft and the target share one graph. A step of width 1 drafts nothing, and is plain decoding.
"""

from __future__ import annotations

from itertools import product
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from sglang.srt.distributed.parallel_state import get_tp_group, graph_capture
from sglang.srt.scale_seq.model.passes import logits_of, states_of
from sglang.srt.scale_seq.speculation.drafts.base import Draft

if TYPE_CHECKING:
    from sglang.srt.managers.schedule_batch import ScheduleBatch
    from sglang.srt.model_executor.model_runner import ModelRunner


class Scored(NamedTuple):
    """The tensors may be a graph's buffers, which the next step overwrites."""

    chains: torch.Tensor  # [requests, width]: each request's newest token, and those drafted
    positions: torch.Tensor  # [requests, width]
    slots: torch.Tensor  # [requests, width]
    logits: torch.Tensor  # [requests * width, vocabulary]


class Step:
    def __init__(self, runner: ModelRunner, draft: Draft, width: int, max_requests: int) -> None:
        self.runner, self.draft, self.width, self.max_requests = runner, draft, width, max_requests
        self.backend = type(runner.attn_backend)(runner)
        self.backend.step_rows *= width
        self.backend.init_cuda_graph_state(max_requests, max_requests * width)
        self.rows = torch.zeros(max_requests, dtype=torch.long, device=runner.device)
        self.lengths = torch.ones_like(self.rows)
        self.sizes: list[int] = []
        self.graphs: dict[tuple[int, bool, bool], torch.cuda.CUDAGraph] = {}
        self.adapters: Any = getattr(runner, "lora_manager", None)

    @torch.no_grad()
    def capture(self, sizes: list[int], memory: Any) -> None:
        """A graph for each of `sizes`, which ascend, with and without the cascade and adapters."""
        self.sizes = sizes
        ids = self.rows.new_zeros(3, sizes[-1], self.width)
        shape = (sizes[-1] * self.width, self.runner.model_config.vocab_size)
        logits = self.rows.new_zeros(shape, dtype=torch.float32)
        self.outputs = Scored(ids[0], ids[1], ids[2], logits)
        with graph_capture() as capturing:
            for size in reversed(sizes):
                self._describe(size, in_capture=True)
                cascades = (False, True) if self.backend.can_cascade(size) else (False,)
                for cascade, adapted in product(cascades, {False, bool(self.adapters)}):
                    if self.adapters:
                        self.adapters.memory_pool.in_use = adapted
                    self._score_into_buffers(size, cascade)  # compiles the kernels
                    torch.cuda.synchronize()
                    get_tp_group().barrier()
                    graph = self.graphs[size, cascade, adapted] = torch.cuda.CUDAGraph()
                    with torch.cuda.graph(graph, pool=memory, stream=capturing.stream):
                        self._score_into_buffers(size, cascade)
        torch.cuda.synchronize()

    def has_graph(self, num_requests: int) -> bool:
        return bool(self.sizes) and num_requests <= self.sizes[-1]

    def score(self, batch: ScheduleBatch) -> Scored:
        rows, lengths, count = batch.req_pool_indices, batch.seq_lens, len(batch.reqs)
        adapted = bool(self.adapters) and self.adapters.prepare_chains(
            [req.lora_id for req in batch.reqs], self.width
        )
        size = next((size for size in self.sizes if size >= count), count)
        self.rows[:count], self.lengths[:count] = rows, lengths
        if size > count:
            self.rows[count:size].zero_()
            self.lengths[count:size].fill_(1)
        self._describe(size, in_capture=False)
        cascade = self.backend.cascade_pays and self.backend.can_cascade(size)
        if not self.has_graph(count):
            return self._score(size, cascade)
        self.graphs[size, cascade, adapted].replay()
        return self._buffers(count)

    def _describe(self, size: int, in_capture: bool) -> None:
        lengths = self.lengths[:size] + self.width
        batch = SimpleNamespace(
            batch_size=size, req_pool_indices=self.rows[:size], seq_lens=lengths
        )
        self.backend.init_forward_metadata_out_graph(batch, in_capture)

    def _score(self, size: int, cascade: bool) -> Scored:
        rows, lengths, sequences = self.rows[:size], self.lengths[:size], self.draft.sequences
        chains = sequences.tokens[rows, lengths].long()[:, None]
        if self.width > 1:
            chains = torch.cat([chains, self.draft.propose(rows, lengths, self.width - 1)], dim=1)
        positions = sequences.span(lengths, self.width)
        slots = sequences.slots[rows[:, None], positions].long()
        backend, model = self.backend, self.runner.model
        backend.plan_graph_step(cascade)
        states = states_of(model, backend, chains.flatten(), positions.flatten(), slots.flatten())
        return Scored(chains, positions, slots, logits_of(model, states))

    def _score_into_buffers(self, size: int, cascade: bool) -> None:
        for buffer, result in zip(self._buffers(size), self._score(size, cascade), strict=True):
            buffer.copy_(result)

    def _buffers(self, count: int) -> Scored:
        chains, positions, slots, logits = self.outputs
        return Scored(
            chains[:count], positions[:count], slots[:count], logits[: count * self.width]
        )

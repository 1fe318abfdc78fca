"""Every running request's tokens and slots, on the device.

The host learns what a step accepted only after it has launched the next. So a step reads its
inputs from here, and never waits for the host.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import torch

if TYPE_CHECKING:
    from sglang.srt.managers.schedule_batch import ScheduleBatch
    from sglang.srt.model_executor.model_runner import ModelRunner


class Sequences:
    """A row a request, as in sglang's own table of slots. Row 0 is padding's.

    A request's *length* counts the tokens that have KV. One more token, its newest, has none yet.
    """

    def __init__(self, runner: ModelRunner, chain_tokens: int) -> None:
        self.chain_tokens = chain_tokens
        self.slots = runner.req_to_token_pool.req_to_token
        num_rows, num_columns = self.slots.shape
        self.longest = min(num_columns, runner.token_to_kv_pool.size)
        self.tokens = self.slots.new_zeros(num_rows, self.longest + chain_tokens)
        self.counting = torch.arange(self.tokens.shape[1], device=self.slots.device)

    def admit(self, batch: ScheduleBatch) -> None:
        """Copy in the prompts, and what a retracted request had generated."""
        for req, row in zip(batch.reqs, batch.req_pool_indices_cpu.tolist(), strict=True):
            parts = [np.asarray(ids, np.int32) for ids in (req.origin_input_ids, req.output_ids)]
            ids = torch.from_numpy(np.concatenate(parts))
            ids = ids.pin_memory() if self.tokens.is_cuda else ids
            self.tokens[row, : len(ids)].copy_(ids, non_blocking=True)

    def span(self, starts: torch.Tensor, width: int) -> torch.Tensor:
        """`width` positions from each start: [requests, width]."""
        return starts[:, None] + self.counting[:width]

    def write(self, rows: torch.Tensor, starts: torch.Tensor, tokens: torch.Tensor) -> None:
        self.tokens[rows[:, None], self.span(starts, tokens.shape[1])] = tokens.int()

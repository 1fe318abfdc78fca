"""The processes of a run: one, or those that `torchrun` has started."""

from __future__ import annotations

import os
from collections.abc import Iterable
from datetime import timedelta

import torch
from torch import distributed

# A server would take these for its own.
LAUNCHER_VARIABLES = (
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_", "ROLE_"),
    *("MASTER_", "TORCHELASTIC_"),
)
_LONGEST_WAIT = timedelta(days=30)  # one rank's share of the disk may be full long before another's


class Ranks:
    def __init__(self, device: str) -> None:
        self.rank, self.size = int(os.getenv("RANK", 0)), int(os.getenv("WORLD_SIZE", 1))
        self.local_rank = int(os.getenv("LOCAL_RANK", 0))
        self.on_this_host = int(os.getenv("LOCAL_WORLD_SIZE", 1))
        self.is_first, self.on_gpu = self.rank == 0, device == "cuda"
        self.device = f"cuda:{self.local_rank}" if self.on_gpu else "cpu"
        if self.on_gpu:
            torch.cuda.set_device(self.device)
        if self.size > 1:
            backend = "cpu:gloo,cuda:nccl" if self.on_gpu else "gloo"
            distributed.init_process_group(backend, timeout=_LONGEST_WAIT)

    def most(self, *values: float) -> list[float]:
        """The largest of each among the ranks, so that all decide alike. It waits for them all."""
        tensor = torch.tensor(values, dtype=torch.float64)
        if self.size > 1:
            distributed.all_reduce(tensor, distributed.ReduceOp.MAX)
        return tensor.tolist()

    def meet(self) -> None:
        self.most(0)

    def add_up(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors if self.size > 1 else ():
            distributed.all_reduce(tensor)

    def close(self) -> None:
        if self.size > 1:
            distributed.destroy_process_group()

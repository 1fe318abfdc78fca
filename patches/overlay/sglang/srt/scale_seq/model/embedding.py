"""The n embedding tables, which turn tokens into rows."""

from __future__ import annotations

import logging

import torch
from torch import nn

from sglang.srt.distributed import tensor_model_parallel_all_reduce
from sglang.srt.runtime_context import get_parallel
from sglang.srt.scale_seq import switches
from sglang.srt.scale_seq.kernels.gather import gather_rows
from sglang.srt.scale_seq.model.host_memory import empty_on_host

logger = logging.getLogger(__name__)

_ROWS_COMPARED = 4096  # at once


def allocate_tables(shape: tuple[int, int, int]) -> torch.Tensor:
    """Room for the tables: a step reads so little of them that they can stay off the GPU."""
    if torch.get_default_device().type == "cuda" and switches.tables_on_host():
        try:
            tables = empty_on_host(shape, torch.get_default_dtype())
        except MemoryError as error:
            logger.warning(
                "Hidden Decoding: cannot pin host memory for the embedding tables (%s). "
                "They stay on the GPU, and the KV pool is smaller by their size.",
                error,
            )
        else:
            logger.info(
                "Hidden Decoding: %.1f GB of embedding tables are in pinned host memory.",
                tables.nbytes / 1e9,
            )
            return tables
    return torch.empty(shape)


class StreamEmbedding(nn.Module):
    """All tables in one tensor. Each tensor-parallel rank holds one range of the vocabulary."""

    def __init__(self, num_streams: int, vocab_size: int, hidden_size: int) -> None:
        super().__init__()
        self.tp_size = get_parallel().tp_size
        num_ids = -(-vocab_size // self.tp_size)
        self.first_id = get_parallel().tp_rank * num_ids
        tables = allocate_tables((num_streams, num_ids, hidden_size))
        self.tables = nn.Parameter(tables, requires_grad=False)

    def load_table(self, stream: int, table: torch.Tensor) -> None:
        shard = table[self.first_id : self.first_id + self.tables.shape[1]]
        self.tables[stream, : len(shard)] = shard
        self.tables[stream, len(shard) :] = 0

    def holds(self, stream: int, table: torch.Tensor) -> bool:
        """A trained table differs within its first rows, so the rest is then not read."""
        shard = table[self.first_id : self.first_id + self.tables.shape[1]]
        pieces = (each.split(_ROWS_COMPARED) for each in (self.tables[stream, : len(shard)], shard))
        return all(old.equal(new.to(old)) for old, new in zip(*pieces, strict=True))

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        """[tokens] to [tokens * n, hidden], a token's rows side by side."""
        if self.tables.is_cuda:
            rows = gather_rows(self.tables, input_ids, self.first_id)
        else:
            local_ids = input_ids - self.first_id
            held_ids = local_ids.clamp(0, self.tables.shape[1] - 1)
            streams = self.tables[:, held_ids].transpose(0, 1)  # [tokens, n, hidden]
            rows = (streams * (held_ids == local_ids)[:, None, None]).flatten(0, 1).contiguous()
        return tensor_model_parallel_all_reduce(rows) if self.tp_size > 1 else rows

"""One gather for all n embedding tables."""

import torch
import triton
import triton.language as tl


@triton.jit
def _gather(
    tables: tl.tensor,
    input_ids: tl.tensor,
    rows: tl.tensor,
    first_id: tl.constexpr,
    NUM_IDS: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, stream = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    features = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    local_id = tl.load(input_ids + token) - first_id
    held = features < tl.where((local_id >= 0) & (local_id < NUM_IDS), HIDDEN, 0)
    row = tl.load(tables + (stream * NUM_IDS + local_id) * HIDDEN + features, held, other=0.0)
    start = (token * tl.num_programs(1) + stream) * HIDDEN
    tl.store(rows + start + features, row, features < HIDDEN)


def gather_rows(tables: torch.Tensor, input_ids: torch.Tensor, first_id: int) -> torch.Tensor:
    """[tokens * n, hidden] from [n, ids, hidden]. An id that this shard lacks gives zeros."""
    num_streams, num_ids, hidden = tables.shape
    rows = tables.new_empty(len(input_ids) * num_streams, hidden)
    block = 1024
    grid = (len(input_ids), num_streams, triton.cdiv(hidden, block))
    _gather[grid](tables, input_ids.contiguous(), rows, first_id, num_ids, hidden, block)
    return rows

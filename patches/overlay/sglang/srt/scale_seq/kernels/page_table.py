"""A batch's page table and lengths in rows, built on the device from its token slots."""

import torch
import triton
import triton.language as tl

_BLOCK = 512


@triton.jit(do_not_specialize=["table_stride"])
def _fill(
    req_to_token: tl.tensor,
    req_indices: tl.tensor,
    seq_lens: tl.tensor,
    page_table: tl.tensor,
    kv_rows: tl.tensor,
    q_starts: tl.tensor,
    to_pool: tl.tensor,
    table_stride: int,
    REACH: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    STREAMS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    request = tl.program_id(0).to(tl.int64)
    num_tokens = tl.load(seq_lens + request).to(tl.int32)
    slots = req_to_token + tl.load(req_indices + request).to(tl.int64) * TOKEN_STRIDE
    if q_starts is not None:
        num_new = (tl.load(q_starts + request + 1) - tl.load(q_starts + request)) // STREAMS
        num_skipped = tl.maximum(num_tokens - num_new - REACH, 0) // PAGE_SIZE * PAGE_SIZE
        slots += num_skipped
        num_tokens -= num_skipped
    tl.store(kv_rows + request, num_tokens * STREAMS)
    num_pages = tl.cdiv(num_tokens, PAGE_SIZE)
    for start in range(0, num_pages, BLOCK):
        page = start + tl.arange(0, BLOCK)
        first_slot = tl.load(slots + page * PAGE_SIZE, page < num_pages, other=0)
        if to_pool is not None:
            first_slot = tl.load(to_pool + first_slot).to(first_slot.dtype)
        tl.store(
            page_table + request * table_stride + page, first_slot // PAGE_SIZE, page < num_pages
        )


def fill_page_table(
    page_table: torch.Tensor,  # written: [requests, pages], as far as each request reaches
    kv_rows: torch.Tensor,  # written: [requests]
    req_to_token: torch.Tensor,
    req_indices: torch.Tensor,
    seq_lens: torch.Tensor,
    page_size: int,
    num_streams: int,
    window: tuple[torch.Tensor, int] | None = None,
    to_pool: torch.Tensor | None = None,  # another pool's slot for each of `req_to_token`'s
) -> None:
    """A window is the batch's `q_starts`, and how many tokens before its queries a request keeps.

    The pages that lie wholly before those are left out, of the table and of the lengths.
    """
    q_starts, reach = window or (None, 0)
    _fill[(len(page_table),)](
        req_to_token,
        req_indices,
        seq_lens,
        page_table,
        kv_rows,
        q_starts,
        to_pool,
        page_table.stride(0),
        REACH=reach,
        TOKEN_STRIDE=req_to_token.stride(0),
        PAGE_SIZE=page_size,
        STREAMS=num_streams,
        BLOCK=_BLOCK,
    )

"""Find the prefixes that a decode batch shares."""

import torch
import triton
import triton.language as tl


@triton.jit(do_not_specialize=["table_stride"])
def _find(
    page_table: tl.tensor,
    kv_rows: tl.tensor,
    leaders: tl.tensor,
    depths: tl.tensor,
    saved_pages: tl.tensor,
    table_stride: int,
    PAGE_ROWS: tl.constexpr,
    STREAMS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    me, other = tl.program_id(0), tl.arange(0, BLOCK)
    is_other = (other < tl.num_programs(0)) & (other != me)
    # The page of the token being decoded belongs to the tail.
    rows = tl.minimum(tl.load(kv_rows + other, is_other, other=STREAMS), tl.load(kv_rows + me))
    high = (rows - STREAMS) // PAGE_ROWS
    low = tl.zeros_like(high)
    mine = page_table + me.to(tl.int64) * table_stride
    theirs = page_table + other.to(tl.int64) * table_stride
    # Two requests that share a page of the radix tree share all before it, so bisect.
    while tl.max(high - low) > 0:
        open_, middle = low < high, (low + high) // 2
        same = tl.load(mine + middle, open_, other=0) == tl.load(theirs + middle, open_, other=1)
        low = tl.where(same, middle + 1, low)
        high = tl.where(open_ & ~same, middle, high)

    others = tl.sum((low[None, :] >= low[:, None]).to(tl.float32), 1)
    gain = low * others / (others + 1)
    depth = tl.max(tl.where(gain == tl.max(gain), low, 0))
    leader = tl.min(tl.where((low >= depth) & (depth > 0), tl.minimum(other, me), me))
    tl.store(leaders + me, leader)
    tl.store(depths + me, depth)
    tl.store(saved_pages + me, tl.where(leader == me, 0, depth))


def find_shared_prefixes(
    page_table: torch.Tensor,
    kv_rows: torch.Tensor,
    page_rows: int,
    num_streams: int,
    leaders: torch.Tensor,  # written: the first request that has this request's prefix
    depths: torch.Tensor,  # written: the pages of that prefix
    saved_pages: torch.Tensor,  # written: the pages that this request need not read itself
) -> None:
    """For each request, pick the prefix that spares it most pages, once its readers split them."""
    _find[(len(kv_rows),)](
        page_table,
        kv_rows,
        leaders,
        depths,
        saved_pages,
        page_table.stride(0),
        PAGE_ROWS=page_rows,
        STREAMS=num_streams,
        BLOCK=max(32, triton.next_power_of_2(len(kv_rows))),
        num_warps=8,
    )

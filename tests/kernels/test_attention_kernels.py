import itertools
import random

import pytest
import torch

from sglang.srt.scale_seq.attention.base import RowBatch
from sglang.srt.scale_seq.attention.cascade import plan_cascade
from sglang.srt.scale_seq.kernels.decode_attention import StreamK, decode_attention
from sglang.srt.scale_seq.kernels.page_table import fill_page_table
from sglang.srt.scale_seq.kernels.paged_attention import Tiling, paged_attention
from sglang.srt.scale_seq.kernels.shared_prefix import find_shared_prefixes

TILING = Tiling(queries=32, keys=32, num_warps=4, num_stages=2)
HEADS, KV_HEADS, HEAD_DIM = 6, 2, 64


def ints(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def make_batch(pages, kv_rows, q_rows, device, **fields):
    width = max(map(len, pages))
    table = ints([row + [0] * (width - len(row)) for row in pages], device)
    starts = ints([0, *itertools.accumulate(q_rows)], device)
    return RowBatch(table, ints(kv_rows, device), starts, max(q_rows), **fields)


def plan(batch, **options):
    return batch.bind(paged_attention, tiling=TILING, **options)


def plain_attention(q, cache, batch):
    results = []
    for i, (start, end) in enumerate(itertools.pairwise(batch.q_starts.tolist())):
        k, v = (
            pool[batch.page_table[i].long()].flatten(0, 1)[: batch.kv_rows[i]].double()
            for pool in cache
        )
        k, v = (x.repeat_interleave(HEADS // KV_HEADS, 1) for x in (k, v))
        scores = torch.einsum("qhd,khd->hqk", q[start:end].double(), k) / HEAD_DIM**0.5
        hidden = torch.ones_like(scores[0]).triu(len(k) - (end - start) + 1).bool()
        if batch.window_rows:
            hidden |= torch.ones_like(hidden).tril(len(k) - (end - start) - batch.window_rows)
        results.append(
            torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -1e9).softmax(-1), v)
        )
    return torch.cat(results)


def random_inputs(batch, num_pages, page_rows, device, dtype):
    q = torch.randn(int(batch.q_starts[-1]), HEADS, HEAD_DIM, device=device, dtype=dtype)
    cache = torch.randn(2, num_pages, page_rows, KV_HEADS, HEAD_DIM, device=device, dtype=dtype)
    return q, tuple(cache), torch.full_like(q, torch.nan)


@pytest.mark.parametrize("page_size", [1, 16])
def test_page_table(device, page_size):
    pages = torch.randperm(3 * 600, device=device).view(3, 600).int()
    slots = (
        (pages[:, :, None] * page_size + torch.arange(page_size, device=device)).flatten(1).int()
    )
    table, kv_rows = ints([[-1] * 600] * 2, device), ints([0, 0], device)
    lengths = torch.tensor([513 * page_size + 1, 1], device=device)
    fill_page_table(
        table, kv_rows, slots, torch.tensor([2, 0], device=device), lengths, page_size, 3
    )
    assert table[0].tolist() == pages[2, :514].tolist() + [-1] * 86
    assert table[1].tolist() == pages[0, :1].tolist() + [-1] * 599
    assert kv_rows.tolist() == (3 * lengths).tolist()


@pytest.mark.parametrize("page_size", [1, 4])
def test_a_windows_page_table_starts_at_its_first_page(device, page_size):
    slots = torch.arange(3 * 64, device=device).view(3, 64).int()
    to_pool = torch.arange(3 * 64, device=device) + 1000
    table, kv_rows = ints([[-1] * 24] * 2, device), ints([0, 0], device)
    requests, lengths = torch.tensor([[2, 1], [50, 6]], device=device)
    window = ints([0, 3 * 8, 3 * 9], device), 11  # 8 new tokens, and 1
    fill_page_table(table, kv_rows, slots, requests, lengths, page_size, 3, window, to_pool)
    first = (50 - 8 - 11) // page_size * page_size
    for row, held in zip(table.tolist(), (slots[2, first:50], slots[1, :6]), strict=True):
        pages = ((held[::page_size] + 1000) // page_size).tolist()
        assert row == pages + [-1] * (24 - len(pages))
    assert kv_rows.tolist() == [3 * (50 - first), 3 * 6]


@pytest.mark.parametrize("num_splits", [1, 5])
@pytest.mark.parametrize(
    ("page_rows", "window_rows"), [(3, None), (64, None), (3, 1), (3, 70), (64, 33)]
)
def test_paged_attention(device, dtype, assert_close, page_rows, window_rows, num_splits):
    kv_rows, q_rows = [3, 129, 75, 64], [3, 3, 45, 1]
    free = random.Random(0).sample(range(100), 100)
    pages = [[free.pop() for _ in range(-(-rows // page_rows))] for rows in kv_rows]
    batch = make_batch(pages, kv_rows, q_rows, device, window_rows=window_rows)
    q, cache, out = random_inputs(batch, 100, page_rows, device, dtype)
    splits = {"num_splits": num_splits, "split_rows": ints(32, device)} if num_splits > 1 else {}
    plan(batch, **splits)(q, cache, out)
    assert_close(out, plain_attention(q, cache, batch))


@pytest.mark.parametrize("stride", [3, 8])
def test_only_the_last_stream_attends(device, dtype, assert_close, stride):
    tokens, new_tokens = [1, 43, 25, 8], [1, 2, 25, 7]
    pages = torch.randperm(4 * 11).view(4, 11).tolist()
    kv_rows, q_rows = ([count * stride for count in counts] for counts in (tokens, new_tokens))
    batch = make_batch(pages, kv_rows, q_rows, device)
    q, cache, out = random_inputs(batch, 44, 4 * stride, device, dtype)
    plan(batch, stride=stride)(q, cache, out)
    last = slice(stride - 1, None, stride)
    assert_close(out[last], plain_attention(q, cache, batch)[last])
    assert out.unflatten(0, (-1, stride))[:, :-1].isnan().all()


@pytest.mark.parametrize(
    ("kv_rows", "num_programs"),
    [([3], 4), ([700], 20), ([3, 129, 1, 64, 33, 400], 5), ([96, 90, 70], 1), ([40, 9, 300], 7)],
    ids=str,
)
@pytest.mark.parametrize(
    ("page_rows", "tile"),
    [(32, StreamK(32, 0, 5)), (64, StreamK(32, 0, 7)), (128, StreamK(128, 0, 5, queries=16))],
)
def test_step_attention(device, dtype, assert_close, kv_rows, num_programs, page_rows, tile):
    """Every row of the pool that no sequence holds is NaN. A row before the first key gets 0."""
    free = random.Random(0).sample(range(40), 40)
    pages = [[free.pop() for _ in range(-(-rows // page_rows))] for rows in kv_rows]
    batch = make_batch(pages, kv_rows, [3] * len(pages), device)
    q, cache, out = random_inputs(batch, 40, page_rows, device, dtype)
    for pool in cache:
        pool[free] = torch.nan
        for held, rows in zip(pages, kv_rows, strict=True):
            pool[held[-1], (rows - 1) % page_rows + 1 :] = torch.nan
    sees_keys = torch.tensor([rows + row >= 3 for rows in kv_rows for row in range(3)])
    exact_lse = plan(batch)(q, [pool.nan_to_num() for pool in cache], out.clone())

    tables = {"page_table": batch.page_table, "kv_rows": batch.kv_rows}
    lse = decode_attention(
        q, cache, out, **tables, stream_k=tile._replace(num_programs=num_programs)
    )

    assert_close(out[sees_keys], plain_attention(q, cache, batch)[sees_keys])
    assert_close(lse[:, sees_keys], exact_lse[:, sees_keys])
    assert not out[~sees_keys].any()


def find(batch, page_rows, streams):
    found = torch.zeros(3, len(batch.kv_rows), dtype=torch.int32, device=batch.kv_rows.device)
    find_shared_prefixes(batch.page_table, batch.kv_rows, page_rows, streams, *found)
    return found


def test_the_prefix_that_saves_most_is_chosen(device):
    long, short = [1, 2, 3, 4, 5], [1, 6, 7]
    pages = [[*long, 9], [10], [*short, 11], [*long, 12], [*short, 13], [1, 14]]
    batch = make_batch(pages, [2 * len(row) for row in pages], [2] * 6, device)
    leaders, depths, saved = find(batch, page_rows=2, streams=2).tolist()
    assert depths == [5, 0, 3, 5, 3, 1]
    assert leaders == [0, 1, 2, 0, 2, 0]
    assert saved == [0, 0, 0, 5, 3, 1]


@pytest.mark.parametrize(("seed", "num_parts", "seats"), [(0, 1, 2), (1, 3, 1), (2, 3, 3)])
def test_cascade_equals_plain_attention(device, dtype, assert_close, seed, num_parts, seats):
    """On a random radix tree, in a random order."""
    rng, fresh, streams, page_size = random.Random(seed), itertools.count(1), 3, 4
    pages = [[next(fresh) for _ in range(9)]]
    for _ in range(6):
        shared = rng.choice(pages)[:-1][: rng.choice([0, 2, 9, 9])]
        pages.append(shared + [next(fresh) for _ in range(rng.randint(1, 3))])
    rng.shuffle(pages)
    kv_rows = [(len(row) * page_size - rng.randrange(page_size)) * streams for row in pages]
    batch = make_batch(pages, kv_rows, [streams] * len(pages), device)
    q, cache, out = random_inputs(batch, next(fresh), page_size * streams, device, dtype)
    leaders, depths, saved = find(batch, page_size * streams, streams)
    assert saved.sum() > 0
    plan_cascade(plan, batch, leaders, depths, page_size * streams, KV_HEADS, num_parts, seats)(
        q, cache, out
    )
    assert_close(out, plain_attention(q, cache, batch))


@pytest.mark.parametrize("way", ["whole", "split", "cascade"])
def test_kv_scales_are_undone(device, dtype, assert_close, way):
    batch = make_batch([[1, 2, 3], [1, 2, 4]], [48, 40], [2, 2], device)
    q, cache, out = random_inputs(batch, 5, 16, device, dtype)
    scales = torch.tensor([0.3, 0.007], device=device)
    stored = tuple((pool / scale).to(dtype) for pool, scale in zip(cache, scales, strict=True))
    if way == "cascade":
        attend = plan_cascade(plan, batch, *find(batch, 16, 2)[:2], 16, KV_HEADS, 2, 4)
    else:
        attend = (
            plan(batch, num_splits=2, split_rows=ints(32, device))
            if way == "split"
            else plan(batch)
        )
    attend(q, stored, out, scales)
    meant = [pool.double() * scale for pool, scale in zip(stored, scales, strict=True)]
    assert_close(out, plain_attention(q, meant, batch))


def test_cascade_over_chains_that_cross_a_page(device, dtype, assert_close):
    """The last chain begins in a page that the others share, which must stay in its tail."""
    streams, page_size, chain = 2, 4, 5
    pages = [[1, 2, 3, 4, 5], [1, 2, 3, 6, 7], [8, 9], [1, 2, 3, 10]]
    kv_rows = [tokens * streams for tokens in (17, 20, 6, 14)]
    batch = make_batch(pages, kv_rows, [chain * streams] * 4, device)
    q, cache, out = random_inputs(batch, 11, page_size * streams, device, dtype)
    leaders, depths, _ = find(batch, page_size * streams, chain * streams)
    assert depths[2:].tolist() == [0, 2]
    plan_cascade(plan, batch, leaders, depths, page_size * streams, KV_HEADS, 2, 2)(q, cache, out)
    assert_close(out, plain_attention(q, cache, batch))


def test_queries_before_the_first_key_stay_finite(device, dtype, assert_close):
    """A draft reads a fixed window, which may begin before a short request does."""
    batch = make_batch([[1], [2, 3]], [1, 7], [4, 4], device)
    q, cache, out = random_inputs(batch, 4, 4, device, dtype)
    plan(batch)(q, cache, out)
    assert not out[:3].any()
    assert_close(out[3:], plain_attention(q, cache, batch)[3:])

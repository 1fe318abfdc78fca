"""The 4-bit kernels, against the plain torch path."""

import functools

import pytest
import torch

from sglang.srt.scale_seq.attention.cascade import plan_cascade
from sglang.srt.scale_seq.int4 import packing
from sglang.srt.scale_seq.int4.pieces import Pieces
from sglang.srt.scale_seq.int4.read_kernels import STEP, WIDE, int4_layout, unpack_pages
from sglang.srt.scale_seq.int4.store_kernel import rotate_and_pack
from sglang.srt.scale_seq.kernels.paged_attention import NARROW, paged_attention
from sglang.srt.scale_seq.model.rope import rotate
from sglang.srt.scale_seq.rules import kv
from tests.kernels.test_attention_kernels import (
    HEAD_DIM,
    HEADS,
    KV_HEADS,
    find,
    ints,
    make_batch,
    plain_attention,
)

FLOAT16_PRODUCTS = 6e-3  # the limit of the other kernels in bfloat16


def words_of(streams, head_dim=HEAD_DIM):
    return kv.slot_bytes(4, streams * KV_HEADS, head_dim) // 2


class Pool:
    """Rows of very different sizes and means. What no sequence holds is NaN."""

    def __init__(self, streams, page_size, tokens, device, v_size=1.0, shared_pages=0):
        self.layout = int4_layout(streams, KV_HEADS, page_size, words_of(streams))
        counts = [-(-count // page_size) for count in tokens]
        self.pages = [part.tolist() for part in torch.randperm(sum(counts)).split(counts)]
        self.pages = [self.pages[0][:shared_pages] + own[shared_pages:] for own in self.pages]
        self.streams, self.tokens, self.device = streams, tokens, device
        shape = (2, sum(counts) * page_size, streams, KV_HEADS)
        rows = torch.randn(*shape, HEAD_DIM) + torch.randn(*shape, 1) / 2
        rows *= torch.randn(*shape, 1).mul(0.5).exp()
        rows[1] *= v_size
        packed = packing.pack(rows.flatten(0, 1)).view(2, sum(counts), page_size, -1)
        words = torch.full((*packed.shape[:3], words_of(streams)), -1, dtype=torch.int16)
        for pages, count in zip(self.pages, tokens, strict=True):
            at = (
                torch.tensor(pages)[torch.arange(count) // page_size],
                torch.arange(count) % page_size,
            )
            words[:, at[0], at[1], : packed.shape[3]] = packed[:, at[0], at[1]]
        k, v = packing.unpack(words, streams, KV_HEADS, HEAD_DIM).flatten(2, 3)
        self.cache = tuple(words.to(device))
        self.plain = k.to(device), (v @ packing.hadamard(HEAD_DIM)).to(device)

    def batch(self, new_tokens, **fields):
        rows = ([count * self.streams for count in each] for each in (self.tokens, new_tokens))
        return make_batch(self.pages, *rows, self.device, **fields)

    def plan(self, batch, tiling=STEP, **options):
        return batch.bind(paged_attention, tiling=tiling, layout=self.layout, **options)

    def run(self, attend, batch, dtype):
        q = torch.randn(int(batch.q_starts[-1]), HEADS, HEAD_DIM, device=self.device, dtype=dtype)
        attend(q, self.cache, out := torch.full_like(q, torch.nan))
        return out, plain_attention(q, self.plain, batch)


@pytest.mark.parametrize(("tiling", "num_splits"), [(STEP, 1), (STEP, 3), (WIDE, 3)])
@pytest.mark.parametrize(
    ("streams", "page_size", "window_rows"), [(3, 1, None), (8, 16, None), (3, 4, 70), (1, 64, 33)]
)
def test_attention(
    device, dtype, assert_close, streams, page_size, window_rows, tiling, num_splits
):
    pool = Pool(streams, page_size, [1, 200 // streams, 25], device)
    batch = pool.batch([1, 1, 5], window_rows=window_rows)
    splits = {"num_splits": num_splits, "split_rows": ints(128, device)} if num_splits > 1 else {}
    assert_close(*pool.run(pool.plan(batch, tiling, **splits), batch, dtype), FLOAT16_PRODUCTS)


@pytest.mark.parametrize("v_size", [1e-4, 100])
def test_the_weights_fit_float16_whatever_the_size_of_v(device, dtype, assert_close, v_size):
    pool = Pool(4, 16, [100], device, v_size)
    batch = pool.batch([1])
    assert_close(*pool.run(pool.plan(batch), batch, dtype), FLOAT16_PRODUCTS)


@pytest.mark.gpu
def test_a_long_sum_keeps_its_zeros_cancelled():
    """Tensor cores truncate as they add, and the codes are not centred."""
    pool = Pool(8, 16, [16_384], "cuda")
    batch = pool.batch([1])
    ours, exact = pool.run(pool.plan(batch), batch, torch.bfloat16)
    assert (ours - exact).norm() < 0.02 * exact.norm()  # a fifth of what rounding V costs


def test_cascade(device, dtype, assert_close):
    pool = Pool(2, 8, [50, 45, 60], device, shared_pages=5)
    batch = pool.batch([1, 1, 1])
    leaders, depths = find(batch, 16, 2)[:2]
    assert depths.tolist() == [5, 5, 5]
    attend = plan_cascade(pool.plan, batch, leaders, depths, 16, KV_HEADS, 2, 4)
    assert_close(*pool.run(attend, batch, dtype), FLOAT16_PRODUCTS)


@pytest.mark.parametrize(
    ("num_requests", "piece_pages", "is_unpacked"), [(7, 6, True), (7, 4, False), (3, 6, False)]
)
def test_shared_prefixes_are_unpacked_once(
    device, dtype, assert_close, num_requests, piece_pages, is_unpacked
):
    """Our kernel for plain KV stands in for FA3."""
    pool = Pool(2, 8, range(45, 45 + num_requests), device, shared_pages=5)
    batch, queries = pool.batch([1] * num_requests), []

    def plan_unpacked(batch, _):
        queries.append(int(batch.q_starts[-1]))
        return batch.bind(paged_attention, tiling=NARROW)

    pieces = Pieces(pool.layout, pool.plan, plan_unpacked, 20, piece_pages)

    def plan(batch):
        if batch.packed_rows:
            return pieces.plan_prefixes(batch, len(pool.cache[0]))
        return pool.plan(batch)

    attend = plan_cascade(plan, batch, *find(batch, 16, 2)[:2], 16, KV_HEADS, 2, 2)
    assert_close(*pool.run(attend, batch, dtype), FLOAT16_PRODUCTS)
    assert queries == [8 * is_unpacked]


@pytest.mark.parametrize(("streams", "page_size"), [(3, 1), (8, 16)])
def test_unpacking_ends_in_zeros(device, dtype, assert_close, streams, page_size):
    pool = Pool(streams, page_size, [21], device)
    pages, num_rows = ints(pool.pages[0], device), 21 * streams
    unpacked = unpack_pages(pool.cache, pages, ints(num_rows, device), pool.layout, HEAD_DIM, dtype)
    for ours, plain in zip(unpacked, pool.plain, strict=True):
        assert_close(ours.flatten(0, 1)[:num_rows], plain[pages.long()].flatten(0, 1)[:num_rows])
        assert not ours.flatten(0, 1)[num_rows:].any()


@pytest.mark.parametrize("piece_pages", [1, 7, 100])
def test_a_long_prefill_goes_in_pieces(device, dtype, assert_close, piece_pages):
    """Plain torch stands in for FA3."""
    held = []

    def attend(batch, causal, q, cache, out):
        held.append(len(cache[0]))
        k, v = (x.flatten(0, 1)[: batch.kv_rows[0]].float() for x in cache)
        k, v = (x.repeat_interleave(HEADS // KV_HEADS, 1) for x in (k, v))
        scores = torch.einsum("qhd,khd->hqk", q.float(), k) / HEAD_DIM**0.5
        if causal:
            scores -= 1e9 * torch.ones_like(scores).triu(len(k) - len(q) + 1)
        out.copy_(torch.einsum("hqk,khd->qhd", scores.softmax(-1), v))
        return scores.logsumexp(-1)

    pool, new_tokens = Pool(2, 4, [70, 9, 30, 13, 62, 5], device), [11, 1, 2, 13, 12, 1]
    batch = pool.batch(new_tokens)
    pieces = Pieces(
        pool.layout, pool.plan, lambda *given: functools.partial(attend, *given), 20, piece_pages
    )
    planned = pieces.plan(batch, [2 * count for count in new_tokens], batch.kv_rows.tolist())
    assert_close(*pool.run(planned, batch, dtype), FLOAT16_PRODUCTS)
    assert sum(held) == 18 + 4 + 16 and max(held) <= max(piece_pages, 5)


@pytest.mark.parametrize(("streams", "head_dim"), [(3, 64), (8, 128)])
def test_storing(device, dtype, assert_close, streams, head_dim):
    """Float16 moves a few values to their next step, and none further."""
    slots, words = torch.tensor([5, 0, 9, 2, 11, 7, 1]), words_of(streams, head_dim)
    qkv = torch.randn(7 * streams, HEADS + 2 * KV_HEADS, head_dim).to(dtype)
    norms, means = torch.randn(2, head_dim).add(1).to(dtype), torch.randn(KV_HEADS, head_dim)
    rotations = torch.view_as_real(torch.exp(1j * torch.randn(len(qkv), head_dim // 2)))
    matrices = (torch.randn(2 * KV_HEADS + 1, head_dim, head_dim) / head_dim**0.5).half()
    cache = torch.full((2, 12, words), -1, dtype=torch.int16, device=device)
    on = functools.partial(torch.Tensor.to, device=device)
    layout = int4_layout(streams, KV_HEADS, 1, words)
    ours = rotate_and_pack(
        on(qkv), on(norms), 1e-6, on(rotations), cache, on(slots), on(means), on(matrices), layout
    )

    q, k, v = qkv.float().split([HEADS, KV_HEADS, KV_HEADS], 1)
    q, k = (
        rotate(torch.rms_norm(x, [head_dim], weight.float(), 1e-6), rotations)
        for x, weight in zip((q, k), norms, strict=True)
    )
    indices = [0] * 3 + [1] * 3 + [2, 3, 4, 4]
    turned = torch.einsum(
        "rhd,hde->rhe", torch.cat([q, k - means, v], 1), matrices[indices].float()
    )
    assert_close(ours.cpu(), turned[:, :HEADS], FLOAT16_PRODUCTS)
    for pool, heads in zip(cache.cpu(), turned[:, HEADS:].chunk(2, 1), strict=True):
        codes, ranges = packing.quantise(heads)
        stored = packing.unpack(pool[slots], streams, KV_HEADS, head_dim).flatten(0, 1)
        steps = (stored - packing.dequantise(codes, ranges)).abs() / ranges[..., :1]
        assert steps.max() < 1.2 and (steps > 0.5).float().mean() < 0.01
        assert (pool[[3, 4, 6, 8, 10]] == -1).all()


def test_deterministic_mode_stores_a_token_alike_in_a_step_and_in_a_prefill(device, dtype):
    streams, words, slots = 8, words_of(8), torch.arange(32, device=device)
    random = functools.partial(torch.randn, device=device)
    qkv = random(32 * streams, HEADS + 2 * KV_HEADS, HEAD_DIM).to(dtype)
    norms, means = random(2, HEAD_DIM).add(1).to(dtype), random(KV_HEADS, HEAD_DIM)
    rotations = torch.view_as_real(torch.exp(1j * random(len(qkv), HEAD_DIM // 2)))
    matrices = (random(2 * KV_HEADS + 1, HEAD_DIM, HEAD_DIM) / HEAD_DIM**0.5).half()
    layout = int4_layout(streams, KV_HEADS, 1, words)

    def store(num_calls):
        cache = torch.zeros(2, len(slots), words, dtype=torch.int16, device=device)
        calls = zip(*(each.chunk(num_calls) for each in (qkv, rotations, slots)), strict=True)
        queries = [
            rotate_and_pack(rows, norms, 1e-6, turns, cache, places, means, matrices, layout, True)
            for rows, turns, places in calls
        ]
        return torch.cat(queries), cache

    torch.testing.assert_close(store(4), store(1), rtol=0, atol=0)

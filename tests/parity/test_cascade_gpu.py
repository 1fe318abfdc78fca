"""Cascade attention with the 8B shape's heads, for which FA3 picks other kernels."""

import itertools
import random

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from support import backends
from support.backends import HEAD_DIM, HEADS, KV_HEADS, PAGE, STREAMS

pytestmark = pytest.mark.gpu

WIDTH = 16  # pages a request, at most


def plain_attention(q, cache, slots):
    k, v = (pool[slots].flatten(0, 1).transpose(0, 1).double() for pool in cache)
    visible = torch.ones(STREAMS, k.shape[1], dtype=torch.bool, device="cuda")
    visible = visible.tril(k.shape[1] - STREAMS)
    queries = q.transpose(0, 1).double()
    return scaled_dot_product_attention(queries, k, v, visible, enable_gqa=True).transpose(0, 1)


@pytest.mark.parametrize("name", ["fa3", "triton"])
@pytest.mark.parametrize(
    "groups", [[(32, 9)], [(2, 1)], [(5, 13), (1, 4), (2, 3), (3, 1)]], ids=str
)
def test_equals_plain_torch(monkeypatch, name, groups):
    """A group is its number of requests, and the pages that they share."""
    monkeypatch.setenv("SGLANG_SCALE_SEQ_CASCADE", "on")
    torch.manual_seed(0)
    rng, fresh, requests = random.Random(0), itertools.count(1), []
    for size, depth in groups:
        shared = list(itertools.islice(fresh, depth))
        for _ in range(size):
            pages = shared + list(itertools.islice(fresh, WIDTH - depth))
            requests.append((pages, depth * PAGE + rng.randint(1, 2 * PAGE)))
    rng.shuffle(requests)
    pages, lengths = zip(*requests, strict=True)
    slots = (torch.tensor(pages)[:, :, None] * PAGE + torch.arange(PAGE)).flatten(1).cuda()
    options = {"device": "cuda", "dtype": torch.bfloat16}
    cache = tuple(torch.randn(2, next(fresh) * PAGE, STREAMS, KV_HEADS, HEAD_DIM, **options))
    q = torch.randn(len(requests), STREAMS, HEADS, HEAD_DIM, **options)

    ours = backends.attend(name, q.flatten(0, 1), cache, slots, lengths, 1)

    exact = torch.cat(
        [plain_attention(q[i], cache, slots[i, :length]) for i, length in enumerate(lengths)]
    )
    errors = (ours - exact).norm(dim=-1) / exact.norm(dim=-1)
    assert errors.max() < 1e-2  # of each row and head: one hidden key would exceed it

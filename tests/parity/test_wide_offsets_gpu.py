"""No offset overflows 32 bits, in a layer larger than any that a 141 GB card holds.

Such a card has room for fewer than 240,000 tokens of the 8B shape at n=8, even with FP8 KV.
"""

import pytest
import torch

from support import backends
from support.backends import HEAD_DIM, HEADS, KV_HEADS, PAGE, STREAMS

pytestmark = pytest.mark.gpu

SLOTS, TOKENS = 270_000, 40


@pytest.mark.parametrize("name", ["fa3", "triton", "flashinfer"])
def test_the_last_slots_serve_like_the_first(name):
    from sglang.srt.scale_seq.kernels.rotate_and_store import rotate_and_store

    options = {"device": "cuda", "dtype": torch.bfloat16}
    cache = tuple(torch.zeros(2, SLOTS, STREAMS, KV_HEADS, HEAD_DIM, **options))
    assert cache[0].numel() > 2**31
    qkv = torch.randn(TOKENS * STREAMS, HEADS + 2 * KV_HEADS, HEAD_DIM, **options)
    norms = tuple(torch.ones(2, HEAD_DIM, **options))
    rotations = torch.rand(TOKENS * STREAMS, HEAD_DIM // 2, 2, device="cuda")

    def attend(first_slot, new_tokens):
        slots = torch.arange(first_slot, first_slot + TOKENS, device="cuda")
        q = rotate_and_store(qkv, norms, 1e-6, rotations, cache, slots, torch.bfloat16)
        q = q[-new_tokens * STREAMS :]
        return backends.attend(name, q, cache, slots[None], [TOKENS], new_tokens)

    for new_tokens in (1, TOKENS):
        last, first = attend(SLOTS - 3 * PAGE, new_tokens), attend(PAGE, new_tokens)
        assert first.any()
        assert torch.equal(last, first)
    assert torch.equal(cache[1][-3 * PAGE :], cache[1][PAGE : 4 * PAGE])


def test_the_last_row_of_the_last_table():
    from sglang.srt.scale_seq.kernels.gather import gather_rows

    tables = torch.zeros(STREAMS, 151_936, 4096, dtype=torch.uint8, device="cuda")
    assert tables.numel() > 2**32
    tables[:, -1] = torch.arange(1, STREAMS + 1, device="cuda")[:, None]
    rows = gather_rows(tables, torch.tensor([151_935], device="cuda"), 0)
    assert torch.equal(rows, tables[:, -1])

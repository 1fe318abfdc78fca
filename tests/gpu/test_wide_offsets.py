"""No offset overflows 32 bits, in a layer larger than any that a 141 GB card holds.

Such a card has room for fewer than 240,000 tokens of the 8B shape at n=8, even with FP8 KV.
"""

import importlib
from types import SimpleNamespace

import pytest
import torch

pytestmark = pytest.mark.gpu

SLOTS, STREAMS, HEADS, KV_HEADS, HEAD_DIM, PAGE = 270_000, 8, 32, 8, 128, 16
TOKENS = 40


def make_backend(name, cache, req_to_token):
    from sglang.srt.scale_seq.attention.choice import BACKENDS

    config = SimpleNamespace(
        rows_per_token=STREAMS,
        num_attention_heads=HEADS,
        head_dim=HEAD_DIM,
        get_num_kv_heads=lambda _: KV_HEADS,
    )
    runner = SimpleNamespace(
        model_config=config,
        server_args=SimpleNamespace(
            tp_size=1, enable_deterministic_inference=False, disable_radix_cache=False
        ),
        device="cuda",
        dtype=cache[0].dtype,
        kv_cache_dtype=cache[0].dtype,
        page_size=PAGE,
        token_to_kv_pool=SimpleNamespace(head_num=STREAMS * KV_HEADS),
        req_to_token_pool=SimpleNamespace(req_to_token=req_to_token),
    )
    module, backend = BACKENDS[name]
    return getattr(importlib.import_module(f"sglang.srt.scale_seq.attention.{module}"), backend)(
        runner
    )


@pytest.mark.parametrize("name", ["fa3", "triton", "flashinfer"])
def test_the_last_slots_serve_like_the_first(name):
    from sglang.srt.model_executor.forward_batch_info import ForwardMode
    from sglang.srt.scale_seq.kernels.rotate_and_store import rotate_and_store

    options = {"device": "cuda", "dtype": torch.bfloat16}
    cache = tuple(torch.zeros(2, SLOTS, STREAMS, KV_HEADS, HEAD_DIM, **options))
    assert cache[0].numel() > 2**31
    pages = tuple(pool.view(-1, PAGE * STREAMS, KV_HEADS, HEAD_DIM) for pool in cache)
    qkv = torch.randn(TOKENS * STREAMS, HEADS + 2 * KV_HEADS, HEAD_DIM, **options)
    norms = tuple(torch.ones(2, HEAD_DIM, **options))
    rotations = torch.rand(TOKENS * STREAMS, HEAD_DIM // 2, 2, device="cuda")

    def attend(first_slot, new_tokens):
        slots = torch.arange(first_slot, first_slot + TOKENS, device="cuda")
        q = rotate_and_store(qkv, norms, 1e-6, rotations, cache, slots, torch.bfloat16)
        q = q[-new_tokens * STREAMS :]
        backend = make_backend(name, cache, slots[None].int())
        batch = SimpleNamespace(
            batch_size=1,
            forward_mode=ForwardMode.DECODE if new_tokens == 1 else ForwardMode.EXTEND,
            req_pool_indices=torch.tensor([0], device="cuda"),
            seq_lens=torch.tensor([TOKENS], device="cuda"),
            seq_lens_cpu=torch.tensor([TOKENS]),
            extend_seq_lens=torch.tensor([new_tokens], device="cuda"),
            extend_seq_lens_cpu=[new_tokens],
        )
        backend.init_forward_metadata(batch)
        out = torch.empty_like(q)
        backend.attend(q, pages, out)
        return out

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

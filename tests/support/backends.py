"""An attention backend without a server, with the heads and pages of the 8B shape at n=8."""

from types import SimpleNamespace

import torch

STREAMS, HEADS, KV_HEADS, HEAD_DIM, PAGE = 8, 32, 8, 128, 16


def attend(name, q, cache, slots, lengths, new_tokens):
    """Each request holds its row of `slots` up to its length, and has `new_tokens` queries."""
    from sglang.srt.model_executor.forward_batch_info import ForwardMode

    backend, size = _make_backend(name, cache[0].dtype, slots.int()), len(lengths)
    batch = SimpleNamespace(
        batch_size=size,
        forward_mode=ForwardMode.DECODE if new_tokens == 1 else ForwardMode.EXTEND,
        req_pool_indices=torch.arange(size, device="cuda"),
        seq_lens=torch.tensor(lengths, device="cuda"),
        seq_lens_cpu=torch.tensor(lengths),
        extend_seq_lens=torch.tensor([new_tokens] * size, device="cuda"),
        extend_seq_lens_cpu=[new_tokens] * size,
    )
    backend.init_forward_metadata(batch)
    out = torch.full_like(q, torch.nan)
    pages = tuple(pool.view(-1, PAGE * STREAMS, KV_HEADS, HEAD_DIM) for pool in cache)
    backend.attend(q, pages, out)
    return out


def _make_backend(name, dtype, req_to_token):
    from sglang.srt.scale_seq.attention.choice import backend_class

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
        dtype=dtype,
        kv_cache_dtype=dtype,
        page_size=PAGE,
        token_to_kv_pool=SimpleNamespace(head_num=STREAMS * KV_HEADS, head_dim=HEAD_DIM),
        req_to_token_pool=SimpleNamespace(req_to_token=req_to_token),
    )
    return backend_class(name, dtype)(runner)

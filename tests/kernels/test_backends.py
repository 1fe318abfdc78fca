"""A whole model through the GPU's backends, in Triton's interpreter and with torch for FA3."""

import random
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from support import cpu_host_cache, int4, loading
from support.checkpoints import write_checkpoint
from support.parity import FLOAT32, Gap, random_prompt
from support.reference import Reference
from support.soak.plans import SOFTER

STREAMS, PAGE, NUM_SLOTS = 4, 4, 48


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("backends")
    checkpoint = write_checkpoint(folder / "model", STREAMS, **SOFTER)
    with loading.single_rank(checkpoint, folder):
        yield *loading.load(checkpoint), checkpoint


def flash_attention(q, k, v, *, page_table, cache_seqlens, causal, out, **_):
    """For one sequence."""
    k, v = (pool[page_table[0].long()].flatten(0, 1)[: cache_seqlens[0]] for pool in (k, v))
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) / q.shape[2] ** 0.5
    scores -= 1e9 * causal * torch.ones_like(scores).triu(len(k) - len(q) + 1)
    return out.copy_(torch.einsum("hqk,khd->qhd", scores.softmax(-1), v)), scores.logsumexp(-1)


@pytest.fixture
def card(monkeypatch):
    from sglang.srt.scale_seq.attention import fa3
    from sglang.srt.scale_seq.int4 import fa3 as int4_fa3

    library, zeros = mock.Mock(), torch.zeros
    library.flash_attn_with_kvcache.side_effect = flash_attention
    monkeypatch.setattr(fa3, "import_fa3", lambda: library)
    monkeypatch.setattr(fa3, "is_hopper_or_later", lambda _: True)
    monkeypatch.setattr(int4_fa3, "_LONG_ROWS", 32)
    monkeypatch.setattr(int4_fa3, "_PIECE_BYTES", 2**17)  # four pages
    monkeypatch.setattr(
        torch, "zeros", lambda *size, pin_memory=False, **rest: zeros(*size, **rest)
    )
    with mock.patch.multiple(
        torch.cuda,
        Event=cpu_host_cache.Done,
        get_device_capability=lambda _: (9, 0),
        get_device_properties=lambda _: SimpleNamespace(multi_processor_count=1),
    ):
        yield library


def make_backend(model, config, name, pool_dtype):
    from sglang.srt.scale_seq.attention.choice import backend_class
    from sglang.srt.scale_seq.facts import slot_bytes
    from sglang.srt.scale_seq.int4.calibration import Calibration

    size = slot_bytes(config, 1, pool_dtype) // pool_dtype.itemsize
    pool = torch.zeros(2, 2, NUM_SLOTS, 1, size, dtype=pool_dtype)
    runner = SimpleNamespace(
        model=model,
        model_config=config,
        server_args=SimpleNamespace(
            tp_size=1, enable_deterministic_inference=False, disable_radix_cache=False
        ),
        device="cpu",
        dtype=torch.float32,
        kv_cache_dtype=pool_dtype,
        page_size=PAGE,
        token_to_kv_pool=SimpleNamespace(head_num=1, head_dim=size, get_kv_buffer=pool.__getitem__),
        req_to_token_pool=SimpleNamespace(req_to_token=torch.arange(PAGE, NUM_SLOTS)[None].int()),
    )
    runner.scale_seq_calibration = Calibration(runner)
    return backend_class(name, pool_dtype)(runner)


@torch.no_grad()
def run(model, backend, ids, start, end):
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode
    from sglang.srt.model_executor.forward_context import ForwardContext, forward_context

    batch = ForwardBatch(
        forward_mode=ForwardMode.DECODE if end - start == 1 else ForwardMode.EXTEND,
        batch_size=1,
        input_ids=torch.tensor(ids[start:end]),
        positions=torch.arange(start, end),
        req_pool_indices=torch.tensor([0]),
        out_cache_loc=torch.arange(start, end) + PAGE,
        seq_lens=torch.tensor([end]),
        seq_lens_cpu=torch.tensor([end]),
        seq_lens_sum=end,
        extend_seq_lens_cpu=[end - start],
    )
    backend.init_forward_metadata(batch)
    with forward_context(ForwardContext(attn_backend=backend)):
        return model.model(batch.input_ids, batch.positions, batch)


@pytest.mark.parametrize(
    ("name", "pool_dtype", "fa3_calls"),
    [("triton", torch.float32, 0), ("triton", torch.uint8, 0), ("fa3", torch.uint8, 2 * (1 + 2))],
)
def test_chunks_and_decode_steps(loaded, card, name, pool_dtype, fa3_calls):
    model, config, folder = loaded
    backend, reference = make_backend(model, config, name, pool_dtype), Reference(folder)
    ids, spans = random_prompt(random.Random(0), 26), ((0, 11), (11, 14), (14, 24), (24, 25))
    states = torch.cat([run(model, backend, ids, *span) for span in spans])
    ours = reference.model.lm_head(states).log_softmax(-1)[range(25), ids[1:]]
    is_packed = pool_dtype == torch.uint8
    found = Gap.between(ours, (int4.round_kv(reference) if is_packed else reference).logprobs(ids))
    assert found.within(int4.ON_CPU if is_packed else FLOAT32), found
    assert card.flash_attn_with_kvcache.call_count == fa3_calls

import pytest
import torch
from torch.nn.functional import rms_norm

from sglang.srt.scale_seq.kernels.gather import gather_rows
from sglang.srt.scale_seq.kernels.norm import norm_rows, rows_to_fp8
from sglang.srt.scale_seq.kernels.rotate_and_store import rotate_and_store


@pytest.mark.parametrize(("streams", "hidden", "first_id"), [(1, 7, 0), (3, 1030, 5)])
def test_gather(device, dtype, streams, hidden, first_id):
    tables = torch.randn(streams, 11, hidden, device=device, dtype=dtype)
    ids = torch.tensor([0, 10, 5, 15, 16, 5], device=device)
    everything = torch.zeros(streams, 17, hidden, device=device, dtype=dtype)
    everything[:, first_id : first_id + 11] = tables
    expected = everything[:, ids].transpose(0, 1).flatten(0, 1)
    assert torch.equal(gather_rows(tables, ids, first_id), expected)


@pytest.mark.parametrize(
    ("streams", "heads", "kv_heads", "head_dim"), [(1, 9, 3, 64), (3, 14, 2, 128), (2, 1, 1, 256)]
)
def test_rotate_and_store(device, dtype, assert_close, streams, heads, kv_heads, head_dim):
    options = {"device": device, "dtype": dtype}
    slots = torch.tensor([6, 1, 4], device=device)
    qkv = torch.randn(3 * streams, heads + 2 * kv_heads, head_dim, **options)
    weights = torch.randn(2, head_dim, **options)
    angles = torch.randn(3 * streams, head_dim // 2, device=device)
    turns = torch.polar(torch.ones_like(angles), angles)
    cache = torch.zeros(2, 7, streams, kv_heads, head_dim, **options)

    inputs = (qkv, tuple(weights), 1e-6, torch.view_as_real(turns), tuple(cache), slots, dtype)
    ours = rotate_and_store(*inputs)

    def rotated(x, weight):
        normed = rms_norm(x.float(), [head_dim], weight.float(), 1e-6)
        turned = torch.complex(*normed.chunk(2, -1)) * turns[:, None]
        return torch.cat([turned.real, turned.imag], -1)

    q, k, v = qkv.split([heads, kv_heads, kv_heads], 1)
    assert_close(ours, rotated(q, weights[0]))
    assert_close(cache[0, slots].flatten(0, 1), rotated(k, weights[1]))
    assert torch.equal(cache[1, slots].flatten(0, 1), v)
    assert not cache[:, [0, 2, 3, 5]].any()

    assert_close(rotate_and_store(*inputs, torch.tensor([0.3, 0.007], device=device)), ours)
    assert_close(cache[0, slots].flatten(0, 1), rotated(k, weights[1]) / 0.3)
    assert_close(cache[1, slots].flatten(0, 1), v.float() / 0.007)

    unnormed = rotate_and_store(qkv, (None, None), *inputs[2:])
    turned = torch.complex(*q.float().chunk(2, -1)) * turns[:, None]
    assert_close(unnormed, torch.cat([turned.real, turned.imag], -1))


@pytest.mark.parametrize(("rows", "size"), [(1, 40), (7, 1096), (131, 512)])
def test_norm(device, dtype, assert_close, rows, size):
    inputs = torch.randn(rows, size, device=device, dtype=dtype)
    weight = torch.randn(size, device=device, dtype=dtype)
    exact = rms_norm(inputs.double(), [size], weight.double(), 1e-6)
    assert_close(norm_rows(inputs, weight, 1e-6), exact)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("is_normed", [False, True])
def test_rows_to_fp8(device, dtype, is_normed):
    inputs = torch.randn(7, 1096, device=device, dtype=dtype)
    inputs *= torch.tensor([0, 1e-4, 0.1, 1, 1, 30, 1e4], device=device)[:, None]
    weight = torch.randn(1096, device=device, dtype=dtype) if is_normed else None
    exact = inputs.double()
    if is_normed:
        exact = rms_norm(exact, [1096], weight.double(), 1e-6)
    values, scales = rows_to_fp8(inputs, weight, 1e-6)
    assert values.float().abs().amax(1).tolist() == [0] + [448] * 6
    half_a_step = exact.abs() / 16 + scales[:, None] / 1024
    assert ((values.double() * scales[:, None] - exact).abs() <= half_a_step).all()

import pytest
import torch
from sglang.srt.scale_seq.kernels.few_rows import few_rows_linear
from sglang.srt.scale_seq.kernels.gated import gated_linear
from sglang.srt.scale_seq.kernels.gather import gather_rows
from sglang.srt.scale_seq.kernels.norm import norm_rows
from sglang.srt.scale_seq.kernels.rotate_and_store import rotate_and_store
from torch.nn.functional import rms_norm, silu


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


@pytest.mark.parametrize(("rows", "size"), [(1, 40), (7, 1096), (131, 512)])
def test_norm(device, dtype, assert_close, rows, size):
    inputs = torch.randn(rows, size, device=device, dtype=dtype)
    weight = torch.randn(size, device=device, dtype=dtype)
    exact = rms_norm(inputs.double(), [size], weight.double(), 1e-6)
    assert_close(norm_rows(inputs, weight, 1e-6), exact)


@pytest.mark.parametrize(
    ("rows", "in_size", "out_size"), [(1, 40, 5), (7, 1096, 75), (16, 512, 64)]
)
def test_few_rows(device, dtype, assert_close, rows, in_size, out_size):
    inputs = torch.randn(rows, in_size, device=device, dtype=dtype)
    weight = torch.randn(2 * out_size, in_size, device=device, dtype=dtype) / in_size**0.5
    residual = torch.randn(rows, 2 * out_size, device=device, dtype=dtype)
    exact = inputs.double() @ weight.double().T
    gate, up = exact.chunk(2, -1)
    assert_close(few_rows_linear(inputs, weight), exact)
    assert_close(few_rows_linear(inputs, weight, gated=True), silu(gate) * up)
    assert_close(few_rows_linear(inputs, weight, add_to=residual.clone()), exact + residual)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("rows", [17, 65, 129, 2307])
def test_gated(device, dtype, assert_close, rows):
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("the kernel is for Hopper")
    inputs = torch.randn(rows, 200, device=device, dtype=dtype)
    weight = torch.randn(2 * 1160, 200, device=device, dtype=dtype) / 5
    gate, up = (inputs.double() @ weight.double().T).chunk(2, -1)
    assert_close(gated_linear(inputs, weight), silu(gate) * up)

import itertools

import pytest
import torch
from torch.nn.functional import silu

from sglang.srt.scale_seq.kernels.gemm import choose, multiply
from sglang.srt.scale_seq.kernels.gemm_small_m import empty_partly_normed
from sglang.srt.scale_seq.kernels.gemm_w4a16 import pack
from sglang.srt.scale_seq.kernels.operands import Matrix, Successor

# Rows, features, and half of the weight's rows.
ON_HOPPER = [
    *((rows, 1104, 1160) for rows in (3, 16, 17, 32, 33, 64, 65, 257, 384, 513, 897, 2307, 2433)),
    (7, 4112, 1160),
    (65, 1104, 520),
    (40, 1104, 8520),
    (65, 1104, 8520),
]


def random_matrix(rows, size, spread, device, dtype):
    """And the values that it stands for."""
    values = torch.randn(rows, size, device=device)
    if dtype != torch.float8_e4m3fn:
        values = (values * spread).to(dtype)
        return Matrix(values), values.double()
    values = (values * 50).to(dtype)
    scales = (torch.rand(rows, device=device) + 0.5) * spread / 50
    return Matrix(values, scales), values.double() * scales[:, None]


def packed_matrix(rows, size, spread, device, group_size):
    codes = torch.randint(16, (rows, size), device=device)
    zeros = torch.randint(16, (rows, size // group_size), device=device)
    scales = ((torch.rand(zeros.shape, device=device) + 0.5) * spread / 6).bfloat16()
    exact = (codes.unflatten(1, (-1, group_size)) - zeros[..., None]) * scales[..., None].double()
    return pack(codes, zeros, scales), exact.flatten(1)


@pytest.fixture
def check(device, dtype, assert_close):
    def check(rows, in_size, out_size, operand_dtype, group_size=None):
        inputs, exact_inputs = random_matrix(rows, in_size, 1, device, operand_dtype)
        weight, exact_weight = (packed_matrix if group_size else random_matrix)(
            2 * out_size, in_size, in_size**-0.5, device, group_size or operand_dtype
        )
        exact = exact_inputs @ exact_weight.T
        gate, up = exact.chunk(2, -1)
        residual = torch.randn(rows + 1, 2 * out_size, device=device, dtype=dtype)
        ends = {"stored": exact, "gated": silu(gate) * up, "added": exact + residual[:rows]}
        for epilogue, expected in ends.items():
            room = residual[:, : expected.shape[1]].clone()
            assert_close(multiply(inputs, weight, room[:rows], epilogue), expected)
            assert torch.equal(room[rows], residual[rows, : expected.shape[1]])

    return check


@pytest.mark.parametrize(
    ("rows", "in_size", "out_size"), [(1, 40, 5), (7, 1096, 75), (16, 512, 64)]
)
def test_few_rows(check, dtype, rows, in_size, out_size):
    check(rows, in_size, out_size, dtype)


@pytest.mark.parametrize("epilogue", ["stored", "gated"])
@pytest.mark.parametrize(
    ("rows", "in_size", "hidden"), [(1, 64, 40), (7, 2056, 80), (11, 256, 1096)]
)
def test_a_norm_between_two_gemms(device, dtype, assert_close, rows, in_size, hidden, epilogue):
    """Rows differ in size, the smallest is near `eps`, and each has an outlier."""
    inputs, _ = random_matrix(rows, in_size, 1e-3, device, dtype)
    first, _ = random_matrix(hidden, in_size, in_size**-0.5, device, dtype)
    second, exact_second = random_matrix(96, hidden, hidden**-0.5, device, dtype)
    residual = (
        torch.randn(rows, hidden, device=device) * torch.logspace(-4, 3, rows).to(device)[:, None]
    )
    residual[:, -1] *= 10
    residual, gain, eps = residual.to(dtype), torch.randn(hidden, device=device, dtype=dtype), 1e-6
    added = residual.double() + inputs.values.double() @ first.values.double().T

    partly_normed = empty_partly_normed(residual, eps)
    partly_normed.squares.fill_(torch.nan)
    multiply(inputs, first, residual, "added", Successor(second.values, gain, partly_normed))
    out = residual.new_empty(rows, 48 if epilogue == "gated" else 96)
    multiply(partly_normed, second, out, epilogue, Successor(first.values))

    scales = (residual.double().square().mean(1, keepdim=True) + eps).rsqrt()
    exact = partly_normed.values.double() * scales @ exact_second.T
    gate, up = exact.chunk(2, -1)
    assert_close(residual, added)
    assert_close(partly_normed.values * scales, residual.double() * gain * scales)
    assert_close(out, silu(gate) * up if epilogue == "gated" else exact)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("operand_dtype", [torch.bfloat16, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize(("rows", "in_size", "out_size"), ON_HOPPER)
def test_every_tiling(check, rows, in_size, out_size, operand_dtype):
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("the kernels are for Hopper")
    check(rows, in_size, out_size, operand_dtype)


@pytest.mark.parametrize("is_fp8", [False, True])
@pytest.mark.parametrize("epilogue", ["stored", "gated", "added"])
def test_those_shapes_reach_every_tiling_that_a_model_gets(epilogue, is_fp8):
    def tilings(shapes):
        chosen = (choose(*shape, epilogue, is_fp8, 132) for shape in shapes if shape[0] > 16)
        return {(each.func, each.keywords["tile"]) for each in chosen if hasattr(each, "func")}

    sizes = itertools.product(range(24, 4097, 8), range(1024, 25000, 1024), (1024, 4096))
    tested = [(rows, 2 * out_size, in_size) for rows, in_size, out_size in ON_HOPPER]
    assert tilings(sizes) == tilings(tested)


@pytest.mark.parametrize(
    ("rows", "in_size", "group_size"), [(1, 128, 128), (7, 1024, 32), (9, 768, 64), (40, 384, 32)]
)
def test_four_bits(check, dtype, rows, in_size, group_size):
    check(rows, in_size, 37, dtype, group_size)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("rows", [8, 16, 17, 64, 65, 129, 257, 513, 2307])
def test_every_tiling_of_four_bits(check, dtype, rows):
    check(rows, 2048, 1160, dtype, 128)

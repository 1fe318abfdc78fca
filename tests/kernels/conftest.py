"""Each kernel runs against plain torch: compiled on a GPU, and in Triton's interpreter on a CPU."""

import pytest
import torch


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture
def dtype(device):
    return torch.bfloat16 if device == "cuda" else torch.float32


@pytest.fixture
def assert_close(dtype):
    """The error's norm as a share of the result's: a few roundings of the dtype."""

    def check(ours, exact, limit=1e-5 if dtype == torch.float32 else 6e-3):
        assert ours.shape == exact.shape
        error = (ours.double() - exact.double()).norm() / exact.double().norm()
        assert error < limit

    return check

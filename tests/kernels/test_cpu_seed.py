import pytest
import torch


def test_the_hash_in_torch_equals_sglangs_kernel():
    cpu_seed = pytest.importorskip(
        "sglang.kernels.ops.sampling.murmur_hash_torch", reason="no seeds on this CPU"
    )
    from sglang.kernels.ops.sampling.murmur_hash import murmur_hash32_kernel

    seeds = torch.tensor([0, -1, 2**62 + 12345]).to(torch.uint64)
    positions, columns = torch.tensor([0, 7, 131_071]), torch.arange(151_000, 151_013)
    expected = torch.empty(3, 13, dtype=torch.uint32)
    murmur_hash32_kernel[3, 1](seeds, positions, columns, expected, 3, 13, BLOCK_SIZE=16)
    assert torch.equal(cpu_seed.hash_columns(seeds, positions, columns), expected.long())

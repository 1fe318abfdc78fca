import pytest
import torch
from torch.nn.functional import silu

from sglang.srt.scale_seq.kernels.lora import LoraSlots, expand, shrink

RANKS = [3, 0, 64, 17]  # by slot. The second adapts other projections.


def make_bank(in_size, widths, token_slots, rows_per_token, **options):
    a = torch.randn(len(RANKS), len(widths), max(RANKS), in_size, **options) / in_size**0.5
    b = torch.randn(len(RANKS), max(RANKS), sum(widths), **options) / 4
    for slot, rank in enumerate(RANKS):
        a[slot, :, rank:] = b[slot, rank:] = 0
    ranks, slots = (
        torch.tensor(values, dtype=torch.int32, device=a.device) for values in (RANKS, token_slots)
    )
    return LoraSlots(a, b, ranks, widths, slots, rows_per_token, batch_invariant=False)


def exact_sum(inputs, base, adapters):
    total = base.double()
    row_slots = adapters.token_slots.repeat_interleave(adapters.rows_per_token)[: len(inputs)]
    for slot in range(len(RANKS)):
        parts = zip(
            adapters.a[slot].double(),
            adapters.b[slot].double().split(adapters.widths, 1),
            strict=True,
        )
        change = torch.cat([inputs.double() @ a.T @ b for a, b in parts], 1)
        total += change * (row_slots == slot)[:, None]
    return total


@pytest.mark.parametrize(
    ("tokens", "rows_per_token", "in_size", "widths", "gated"),
    [
        (7, 3, 600, (128, 64, 64), False),
        (19, 1, 40, (75,), False),
        (5, 8, 128, (136, 136), True),
        (65, 8, 136, (48, 48), True),  # the tiles of a long prefill
        (171, 3, 72, (40,), False),
    ],
)
def test_each_row_gets_its_own_adapter(
    device, dtype, assert_close, tokens, rows_per_token, in_size, widths, gated
):
    options, num_rows = {"device": device, "dtype": dtype}, tokens * rows_per_token
    slots = [2, -1, 0, 3, 1, *torch.randint(-1, 4, (tokens // 16 + 1,)).repeat_interleave(16)]
    adapters = make_bank(in_size, widths, slots, rows_per_token, **options)
    inputs, base = (torch.randn(num_rows, size, **options) for size in (in_size, sum(widths)))
    exact = exact_sum(inputs, base.clone(), adapters)
    if gated:
        gate, up = exact.chunk(2, 1)
        exact = silu(gate) * up
    assert_close(expand(base, shrink(inputs, adapters), adapters, gated), exact)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("tokens", [1, 32, 300])
@pytest.mark.parametrize(("in_size", "widths"), [(4096, (4096, 1024, 1024)), (12288, (4096,))])
def test_the_8b_shape(device, dtype, assert_close, tokens, in_size, widths):
    options = {"device": device, "dtype": dtype}
    adapters = make_bank(in_size, widths, [2, 0, -1, 3] * tokens, 8, **options)
    inputs, base = (torch.randn(8 * tokens, size, **options) for size in (in_size, sum(widths)))
    exact = exact_sum(inputs, base, adapters)
    assert_close(expand(base, shrink(inputs, adapters), adapters), exact)

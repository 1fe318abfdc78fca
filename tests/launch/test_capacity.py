"""`doctor` divides a card as a launch does."""

import pytest

from benchmarks.shapes import QWEN3_8B
from scale_seq.models import capacity
from scale_seq.models.checks import read_config
from support.launching import resolve


@pytest.mark.parametrize("card_mib", [24_564, 46_068, 81_559, 143_771, 183_359])
@pytest.mark.parametrize(("streams", "tp_size"), [(2, 1), (3, 2), (8, 1), (8, 4), (64, 1)])
def test_the_static_fraction_and_the_page(tmp_path, card_mib, streams, tp_size):
    config = read_config(QWEN3_8B.write(tmp_path, streams))
    args = resolve(tmp_path, f"--tp-size {tp_size}", gpu_mb=card_mib)
    estimate = capacity.Estimate(
        config, capacity.Host(card_mib / 1024), capacity.Flags(tp_size=tp_size)
    )
    assert estimate.static_fraction == args.mem_fraction_static
    assert estimate.page_tokens == args.page_size

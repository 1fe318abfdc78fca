"""The choice of a chain's length, for the 8B shape at n=8."""

import random
from collections import Counter

import pytest

EAGLE3 = (0.08, 2.0)


def make_pacing(costs=EAGLE3, chain_tokens=4):
    from sglang.srt.scale_seq.speculation.pacing import Pacing
    from sglang.srt.scale_seq.speculation.step_time import StepTime

    time = StepTime(36, 15.1e9, 8 * 13.9e9, 1.18e6, 4 * 36 * 8 * 8 * 32 * 128)
    return Pacing(time, chain_tokens, *costs)


def widths_taken(pacing, num_requests, context, chance):
    """Once settled. Each drafted token stands by this chance, and results come a step late."""
    from sglang.srt.scale_seq.speculation.pacing import chain_widths

    rng, taken, widths = random.Random(0), [], chain_widths(len(pacing.shares) + 1)

    def finish(width):
        chains = ([rng.random() < chance for _ in range(width - 1)] for _ in range(num_requests))
        pacing.earn([[*chain, False].index(False) for chain in chains])

    for _ in range(3000):
        taken.append(pacing.choose(widths, num_requests, num_requests * context))
        if len(taken) > 1:
            finish(taken[-2])
    finish(taken[-1])
    return Counter(taken[1000:])


@pytest.mark.parametrize(
    ("num_requests", "context", "measured_ms"),
    [(1, 576, 6.06), (1, 20_512, 13.6), (32, 576, 15.02)],
)
def test_the_estimate_is_near_the_docs_figures(num_requests, context, measured_ms):
    seconds = make_pacing().time.seconds(num_requests, num_requests * context, 1)
    assert 1e3 * seconds == pytest.approx(measured_ms, rel=0.1)


@pytest.mark.parametrize("costs", [(0.0, 0.0), EAGLE3, (0.25, 2.0)])
@pytest.mark.parametrize("num_requests", [1, 8, 32])
def test_speculation_stands_aside_and_comes_back(costs, num_requests):
    pacing = make_pacing(costs)

    def time_lost():
        taken = widths_taken(pacing, num_requests, 500, 0)
        extra = (
            n * pacing.extra_time(w, num_requests, 500 * num_requests)
            for w, n in taken.items()
            if w > 1
        )
        return sum(extra) / taken.total()

    assert 0 < time_lost() < 0.035
    assert widths_taken(pacing, num_requests, 500, 1) == {4: 2000}
    assert time_lost() < 0.035


def test_a_large_batch_takes_a_shorter_chain():
    assert widths_taken(make_pacing(), 1, 500, 0.55).most_common(1)[0][0] == 4
    assert widths_taken(make_pacing(), 32, 500, 0.55).most_common(1)[0][0] == 2


def test_a_long_context_pays_for_a_longer_chain():
    """A step then spends its time on reading KV, which a chain does only once."""
    assert widths_taken(make_pacing(), 32, 16, 0.45).most_common(1)[0][0] == 1
    assert widths_taken(make_pacing(), 32, 1400, 0.45).most_common(1)[0][0] == 2
    assert widths_taken(make_pacing(), 8, 16, 0.45).most_common(1)[0][0] == 2
    assert widths_taken(make_pacing(), 8, 16_000, 0.6).most_common(1)[0][0] == 4

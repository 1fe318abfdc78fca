"""Pause with `retract`, update and continue, on any device."""

from support.in_flight import Running, slowed
from support.parity import Gap
from support.trainer import PROMPT

NEW_TOKENS = 40


def paused_in_mid_flight(trainer):
    """Two requests that share a cached prefix."""
    with slowed(trainer.server):
        running = [Running(trainer.server, PROMPT[:size], NEW_TOKENS) for size in (70, 66)]
        trainer.call("/pause_generation", mode="retract")
    return running


def assert_old_then_new(completion, old, new, tolerance):
    """The later tokens are scored as if the new weights had read the whole text."""
    assert len(completion.output) == NEW_TOKENS
    before, after = (each.logprobs(completion.ids)[-NEW_TOKENS:].tolist() for each in (old, new))
    splits = range(1, NEW_TOKENS - 5)
    gaps = [Gap.between(completion.logprobs, before[:at] + after[at:]) for at in splits]
    assert min(gaps).within(tolerance), min(gaps)
    assert not Gap.between(completion.logprobs, before).within(tolerance)

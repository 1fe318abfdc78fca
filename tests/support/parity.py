"""How close a server must come to the reference."""

from typing import NamedTuple

import torch

from support.checkpoints import BYTE_TOKENS


class Gap(NamedTuple):
    """Between two lists of log-probabilities."""

    mean: float
    largest: float

    @classmethod
    def between(cls, ours, theirs):
        gaps = (torch.as_tensor(ours) - torch.as_tensor(theirs)).abs()
        return cls(gaps.mean().item(), gaps.max().item())

    def within(self, tolerance):
        return self.mean <= tolerance.mean and self.largest <= tolerance.largest


FLOAT32 = Gap(mean=1e-4, largest=1e-4)
BFLOAT16 = Gap(mean=0.02, largest=0.1)


def random_prompt(rng, num_tokens):
    return [rng.randrange(BYTE_TOKENS) for _ in range(num_tokens)]


def gap(reference, completions):
    ours, theirs = [], []
    for completion in completions:
        assert completion.logprobs, "the answer has no log-probabilities"
        ours += completion.logprobs
        theirs += reference.logprobs(completion.ids)[-len(completion.logprobs) :].tolist()
    return Gap.between(ours, theirs)


def regret(distributions, output):
    """How far a token of `output` lies below the likeliest, at most. It fills the last rows."""
    rows = distributions[-len(output) :]
    return (rows.amax(-1) - rows[torch.arange(len(rows)), output]).max().item()


def assert_close(ours, theirs):
    """For hidden states and scores from the CPU."""
    torch.testing.assert_close(torch.as_tensor(ours), theirs, rtol=0, atol=FLOAT32.largest)


def assert_matches(reference, completions, tolerance):
    found = gap(reference, completions)
    print(f"{found} over {sum(len(c.logprobs) for c in completions)} tokens")
    assert found.within(tolerance), f"{found} exceeds {tolerance}"

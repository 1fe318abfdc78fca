"""How long a chain to draft, if any: the one that should give the most tokens for its time.

An account is kept in plain decode steps. A chain is charged its estimated extra time and earns
the tokens that it had accepted. Speculation stands aside when the account is overdrawn, and a
small allowance for each step pays for the next try. No clock is read, so all ranks agree.
"""

from __future__ import annotations

import itertools
import operator
from collections import deque
from collections.abc import Sequence

from sglang.srt.scale_seq.speculation.step_time import StepTime

_ALLOWANCE = 0.03  # what a draft that is never accepted costs in the long run
_CHAIN_COST = 0.05  # of sampling and accepting along a chain, in plain steps of one request
_TRY_STEPS = 3
_MAX_SAVINGS = 16.0
_NEWEST_WEIGHT = 0.03  # of a step, in the shares of accepted tokens


def chain_widths(chain_tokens: int) -> list[int]:
    """Each has graphs of its own, so there are few."""
    return [2**power for power in range(1, (chain_tokens - 1).bit_length())] + [chain_tokens]


class Pacing:
    def __init__(
        self, time: StepTime, chain_tokens: int, token_cost: float, catch_up_cost: float
    ) -> None:
        self.time, self.token_cost, self.catch_up_cost = time, token_cost, catch_up_cost
        self.savings, self.is_aside = _MAX_SAVINGS / 4, False
        # At each place of a chain: how often its token stands, if those before it do.
        self.shares = [0.7] * (chain_tokens - 1)
        self.in_flight: deque[int] = deque(maxlen=2)  # the widths of steps without a result

    def choose(self, widths: Sequence[int], num_requests: int, kv_tokens: int) -> int:
        """One of `widths`, or 1 for a plain step. Ask once a step."""
        costs = {width: self.extra_time(width, num_requests, kv_tokens) for width in widths}
        tokens = list(itertools.accumulate(itertools.accumulate([1.0, *self.shares], operator.mul)))
        best = max(widths, key=lambda width: tokens[width - 1] / (1 + costs[width]), default=1)
        width = best if best > 1 and self._affords(costs[best], best) else 1
        self.in_flight.append(width)
        return width

    def earn(self, accepted: list[int]) -> None:
        """The drafted tokens that each request of a finished step kept."""
        self.savings += sum(accepted) / len(accepted)
        width = self.in_flight.popleft() if self.in_flight else 1
        reached = len(accepted)
        for place in range(width - 1):
            stood = sum(count > place for count in accepted)
            surprise = (stood - reached * self.shares[place]) / len(accepted)
            self.shares[place] += _NEWEST_WEIGHT * surprise
            reached = stood
        # A place that is not tried drifts to the one before it, and so gets its turn again.
        for place in range(width - 1, len(self.shares)) if width > 1 else ():
            self.shares[place] += _NEWEST_WEIGHT / 4 * (self.shares[place - 1] - self.shares[place])

    def extra_time(self, width: int, num_requests: int, kv_tokens: int) -> float:
        """In plain steps of this batch."""
        seconds = self.time.seconds
        drafting = (_CHAIN_COST + (width - 1) * self.token_cost) * seconds(1, 0, 1)
        chained, plain = (seconds(num_requests, kv_tokens, each) for each in (width, 1))
        return (chained + drafting) / plain - 1

    def _affords(self, cost: float, width: int) -> bool:
        price_of_a_try = self.catch_up_cost + _TRY_STEPS * cost
        self.savings = min(self.savings + _ALLOWANCE, max(_MAX_SAVINGS, price_of_a_try))
        if self.is_aside:
            if self.savings < price_of_a_try:
                return False
            self.savings -= self.catch_up_cost
        self.is_aside = self.savings < 0 or cost >= width - 1
        if not self.is_aside:
            self.savings -= cost
        return not self.is_aside

"""When to speculate: while the accepted tokens pay for the longer steps.

An account is kept in plain decode steps. A chain is charged its estimated extra time and earns
the tokens that it had accepted. Speculation stands aside when the account is overdrawn, and a
small allowance for each step pays for the next try. No clock is read, so all ranks agree.
"""

from __future__ import annotations

from dataclasses import dataclass

_ALLOWANCE = 0.03  # what a draft that is never accepted costs in the long run
_DOUBLING_ROWS = 320  # a step of this many rows takes twice as long as one of very few
_CHAIN_COST = 0.05  # of sampling and accepting along a chain
_TRY_STEPS = 3
_MAX_SAVINGS = 16.0


@dataclass
class Pacing:
    num_streams: int
    chain_tokens: int
    token_cost: float
    catch_up_cost: float
    savings: float = _MAX_SAVINGS / 4
    is_aside: bool = False

    def speculates(self, num_requests: int) -> bool:
        """Whether this step drafts. Ask once a step."""
        cost = self._extra_time(num_requests)
        price_of_a_try = self.catch_up_cost + _TRY_STEPS * cost
        self.savings = min(self.savings + _ALLOWANCE, max(_MAX_SAVINGS, price_of_a_try))
        if self.is_aside:
            if self.savings < price_of_a_try:
                return False
            self.savings -= self.catch_up_cost
        self.is_aside = self.savings < 0 or cost >= self.chain_tokens - 1
        if not self.is_aside:
            self.savings -= cost
        return not self.is_aside

    def earn(self, accepted: list[int]) -> None:
        """The drafted tokens that each request of a finished step kept."""
        self.savings += sum(accepted) / len(accepted)

    def _extra_time(self, num_requests: int) -> float:
        rows = num_requests * self.num_streams / _DOUBLING_ROWS
        return (_CHAIN_COST + (self.chain_tokens - 1) * (rows + self.token_cost)) / (1 + rows)

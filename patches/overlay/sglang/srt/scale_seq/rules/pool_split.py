"""How a model with a window divides its KV memory. The server and `scale-seq doctor` both ask.

Every token has a slot in the full layers' pool, by which the scheduler and the radix tree know it.
So that pool stays when every layer has a window, and then takes no memory.
"""

from __future__ import annotations

import bisect
from typing import NamedTuple

_SLOTS_WITHOUT_LAYERS = 2**21


class PoolSplit(NamedTuple):
    full_bytes: int  # of a token, in all the layers of that kind
    window_bytes: int
    reach: int  # see `Window.reach`
    page_size: int
    chunk: int
    ratio: float = 0.8  # sglang's default, as is the next
    freeing_interval: int = 128

    @property
    def least_tokens(self) -> int:
        """A window pool in which a lone request of any length is admitted and never retracted.

        It pins its prefix's window, rounded up to a node of the tree, which is a chunk or what
        some request held at its end. It also holds its own window, and what is yet to be freed.
        """
        node = max(self.reach + self.freeing_interval, self.chunk)
        unfreed = max(2 * self.chunk, self.freeing_interval)
        return 2 * self.reach + node + unfreed + 6 * self.page_size

    @property
    def most_held(self) -> int:
        """By a request that decodes after a prompt of its own, whose last nodes are windows."""
        return 3 * self.reach + self.freeing_interval + 4 * self.page_size

    def beside(self, full_tokens: int) -> int:
        """The window pool's tokens. Admission rounds a request up to whole pages there."""
        least = min(self.least_tokens, full_tokens + self.page_size)
        return -(-max(int(full_tokens * self.ratio), least) // self.page_size) * self.page_size

    def fitting(self, num_bytes: float) -> tuple[int, int]:
        """The tokens of the full layers' pool, and of the window pool."""

        def cost(tokens: int) -> int:
            return tokens * self.full_bytes + self.beside(tokens) * self.window_bytes

        sizes = range(0, 2**40, self.page_size)
        full_tokens = sizes[max(bisect.bisect_right(sizes, num_bytes, key=cost) - 1, 0)]
        window_tokens = self.beside(full_tokens)
        if not self.full_bytes and window_tokens >= self.least_tokens:
            full_tokens = max(full_tokens, _SLOTS_WITHOUT_LAYERS)
        return full_tokens, window_tokens

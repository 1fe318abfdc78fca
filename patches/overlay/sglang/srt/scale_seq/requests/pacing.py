"""Long work on the event loop stops now and then, so that other clients' replies go out."""

from __future__ import annotations

import asyncio
import time

LONG_TEXT = 2**15  # characters that take about as long to tokenise as a slice lasts
_SLICE_SECONDS = 0.03
_PAUSE_SECONDS = 0.005  # a token passes several tasks on its way out, so one pass is too few


async def breathe() -> None:
    await asyncio.sleep(_PAUSE_SECONDS)


class Pace:
    def __init__(self) -> None:
        self._resumed = time.monotonic()

    async def step(self) -> None:
        if time.monotonic() - self._resumed > _SLICE_SECONDS:
            await breathe()
            self._resumed = time.monotonic()

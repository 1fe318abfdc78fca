"""sglang's threads read and write the stored pages, and need the GIL after every call."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sglang.srt.managers.scheduler import Scheduler

_PAUSE_SECONDS = 0.002


def let_them_run(scheduler: Scheduler) -> None:
    """When the scheduler has no batch to run."""
    if scheduler.enable_hicache_storage and not scheduler.is_fully_idle():
        time.sleep(_PAUSE_SECONDS)

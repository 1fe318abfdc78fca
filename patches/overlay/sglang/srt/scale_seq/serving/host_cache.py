"""The hierarchical cache's copies wait for the step that is still running.

The overlap scheduler has launched a request's next step before it sees that the request has ended.
That step writes the KV of its last token, into a page that is meanwhile cached or freed.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sglang.srt.managers.cache_controller import HiCacheController
    from sglang.srt.managers.scheduler import Scheduler


def attach(scheduler: Scheduler) -> None:
    if scheduler.enable_hierarchical_cache:
        scheduler.tree_cache.cache_controller.scale_seq_scheduler = scheduler


def before_writing(controller: HiCacheController) -> None:
    if controller.write_queue:
        _await_step(controller.scale_seq_scheduler)


def before_loading(controller: HiCacheController) -> None:
    if controller.load_queue:
        _await_step(controller.scale_seq_scheduler)


def _await_step(scheduler: Scheduler) -> None:
    """A copy follows all that is on the current stream. The host does not wait."""
    scheduler.device_module.current_stream().wait_stream(scheduler.forward_stream)

"""The hierarchical cache's copies wait for the step that is still running.

The overlap scheduler has launched a request's next step before it sees that the request has ended.
That step writes the KV of its last token, into a page that is meanwhile cached or freed.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from sglang.srt.scale_seq.compat.scheduler import cache_controller
from sglang.srt.scale_seq.state import state_of

if TYPE_CHECKING:
    from sglang.srt.managers.cache_controller import HiCacheController
    from sglang.srt.managers.scheduler import Scheduler


class _Controller:
    scheduler: Scheduler


def attach(scheduler: Scheduler) -> None:
    if scheduler.enable_hierarchical_cache:
        state_of(cache_controller(scheduler), _Controller).scheduler = scheduler


def before_writing(controller: HiCacheController) -> None:
    if controller.write_queue:
        _await_step(controller)


def before_loading(controller: HiCacheController) -> None:
    if controller.load_queue:
        _await_step(controller)


def finish_loads(scheduler: Scheduler) -> None:
    """When no batch runs. A prefix is queued for loading before its request is sure of a place.

    Only a prefill starts the load, and only that prefill waits for it.
    """
    if scheduler.enable_hierarchical_cache and cache_controller(scheduler).load_queue:
        scheduler.tree_cache.ready_to_load_host_cache()
        scheduler.device_module.synchronize()


def _await_step(controller: HiCacheController) -> None:
    """A copy follows all that is on the current stream. The host does not wait."""
    scheduler = state_of(controller, _Controller).scheduler
    scheduler.device_module.current_stream().wait_stream(scheduler.forward_stream)

"""An update, or a release of memory, takes its turn between requests.

sglang's lock only waits for the replies of one HTTP process. The scheduler may still hold an
overlapped step, a request whose client has left, or another process's requests. It would then
change the weights under them, and fail to flush the cache.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from sglang.srt.managers import io_struct
from sglang.srt.scale_seq.errors import HELD_REQUESTS
from sglang.srt.scale_seq.folders import resolved
from sglang.srt.scale_seq.state import SchedulerState, TokenizerState, state_of
from sglang.srt.scale_seq.weights.pausing import has_paused_kv
from sglang.srt.scale_seq.weights.updater import refusing

if TYPE_CHECKING:
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.managers.tokenizer_manager import TokenizerManager

_UPDATES = (
    io_struct.UpdateWeightFromDiskReqInput,
    io_struct.UpdateWeightsFromDistributedReqInput,
    io_struct.UpdateWeightsFromIPCReqInput,
    io_struct.UpdateWeightsFromTensorReqInput,
)
_REQUESTS = (
    io_struct.TokenizedGenerateReqInput,
    io_struct.TokenizedEmbeddingReqInput,
    io_struct.BatchTokenizedGenerateReqInput,
    io_struct.BatchTokenizedEmbeddingReqInput,
)


def takes_memory(message: Any) -> bool:
    """Whether it leaves no request a way to go on."""
    if isinstance(message, io_struct.CheckWeightsReqInput):
        return bool(message.action == "reset_tensors")
    return isinstance(message, io_struct.ReleaseMemoryOccupationReqInput)


def _needs_idle(message: Any) -> bool:
    return isinstance(message, _UPDATES) or takes_memory(message)


def hold_until_idle(
    proceed: Callable[..., None], scheduler: Scheduler, messages: list[Any]
) -> None:
    """Keep an update, and the requests behind it, until those before it have left."""
    held = state_of(scheduler, SchedulerState).held
    if not held and not any(map(_needs_idle, messages)):
        return proceed()
    proceed(recv_reqs=[])  # its housekeeping
    _release(proceed, scheduler, held)
    for message in messages:
        if _needs_idle(message) or (held and isinstance(message, _REQUESTS)):
            held.append(message)
        else:
            proceed(recv_reqs=[message])
            if held and isinstance(message, io_struct.AbortReq):  # it may mean a held request
                held.append(message)
        _release(proceed, scheduler, held)


def _release(proceed: Callable[..., None], scheduler: Scheduler, held: deque[Any]) -> None:
    while held:
        is_early = _needs_idle(held[0]) and not scheduler.is_fully_idle()
        if is_early and (takes_memory(held[0]) or not has_paused_kv(scheduler)):
            return
        # Paused requests cannot be waited for. Without a flush, the caller has asked for a mix.
        with refusing(HELD_REQUESTS if is_early and held[0].flush_cache else None):
            proceed(recv_reqs=[held.popleft()])


async def one_at_a_time(
    proceed: Callable[[], Awaitable[Any]], manager: TokenizerManager, message: Any
) -> Any:
    """A link is followed here, once for all of a node's ranks. Another node has its own."""
    async with state_of(manager, TokenizerState).disk_update:
        given = message.model_path
        if manager.server_args.nnodes == 1:
            message.model_path = resolved(given)
        reply = await proceed()
        if reply[0]:
            manager._update_model_path_info(given, message.load_format)
        return reply

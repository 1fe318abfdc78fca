"""The routes send to every replica and merge the replies, but first assert that there is one."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from sglang.srt.managers import tokenizer_control_mixin
from sglang.srt.scale_seq.compat.releases import within

if TYPE_CHECKING:
    from sglang.srt.entrypoints.engine import Engine
    from sglang.srt.managers.tokenizer_manager import TokenizerManager

BY_REPLICA = "scale_seq_by_replica"
_is_ours: ContextVar[bool] = ContextVar("is_ours", default=False)


class _Seen:
    """An object with some attributes replaced."""

    def __init__(self, target: Any, **replaced: Any) -> None:
        vars(self).update(replaced, _target=target)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._target, name, value)


async def as_one(proceed: Callable[..., Awaitable[Any]], manager: TokenizerManager) -> Any:
    if manager.server_args.dp_size == 1:
        return await proceed()
    if within("<0.5.18"):
        return await proceed(self=_Seen(manager, server_args=_Seen(manager.server_args, dp_size=1)))
    _hide_replicas()
    token = _is_ours.set(True)
    try:
        return await proceed()
    finally:
        _is_ours.reset(token)


@functools.cache
def _hide_replicas() -> None:
    if within(">=0.5.18"):  # for `scale-seq rebase`, which reads no early return
        real = tokenizer_control_mixin.get_parallel
        tokenizer_control_mixin.get_parallel = lambda: (
            _Seen(real(), dp_size=1) if _is_ours.get() else real()
        )


def serialize_for_each(
    proceed: Callable[[], list[bytes]], engine: Engine, _: Any, load_format: str | None
) -> list[bytes]:
    """A handle to a tensor opens once, so each rank's payload holds one for every replica."""
    manager = engine.tokenizer_manager
    count = manager.server_args.dp_size if manager.model_config.is_scale_seq else 1
    if count == 1 or load_format == "flattened_bucket":
        return proceed()
    by_rank = zip(*(proceed() for _ in range(count)), strict=True)
    return [pickle.dumps({BY_REPLICA: list(payloads)}) for payloads in by_rank]

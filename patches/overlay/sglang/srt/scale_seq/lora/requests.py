"""Which adapter a request means, and for how long it holds it. `ValueError` is HTTP 400."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator, Callable
from contextlib import ExitStack, aclosing
from typing import TYPE_CHECKING, Any

from sglang.srt.lora.lora_registry import LoRARef, LoRARegistry

if TYPE_CHECKING:
    from fastapi import Request

    from sglang.srt.managers.tokenizer_manager import TokenizerManager

Answers = AsyncGenerator[Any, None]


class Registry(LoRARegistry):
    """Counts a request until its answers end, however they do.

    sglang counts it off where it sees it finish. It misses a refused or aborted request, and
    counts some twice, and an unload then waits for ever.
    """

    def __init__(self, refs: list[LoRARef]) -> None:
        super().__init__(refs)
        self._uses: Counter[str | None] = Counter()
        self._changed = asyncio.Event()

    async def acquire(self, lora_name: Any) -> Any:
        """It never suspends, so no unload comes between the look-up and the count."""
        ids = [name and self._look_up(name) for name in _listed(lora_name)]
        self._uses.update(ids)
        return ids if isinstance(lora_name, list) else ids[0]

    async def release(self, lora_id: Any) -> None:
        """See `let_go`."""

    def let_go(self, lora_id: Any) -> None:
        self._uses -= Counter(_listed(lora_id))
        self._changed.set()

    async def wait_for_unload(self, lora_id: str) -> None:
        while self._uses[lora_id]:
            self._changed.clear()
            await self._changed.wait()
        self._counters.pop(lora_id, None)

    def _look_up(self, name: str) -> str:
        if name not in self._registry:
            raise ValueError(f"The adapter {name} has just been unloaded; load it again.")
        self._registry.move_to_end(name)
        return str(self._registry[name].lora_id)


def use_registry(manager: TokenizerManager) -> None:
    if manager.enable_lora:
        manager.lora_registry = Registry(list(manager.lora_registry.get_all_adapters().values()))


def settle_names(manager: TokenizerManager, request: Any, http: Request | None) -> None:
    """An empty name means the base model."""
    body = getattr(http, "_json", None)  # where Starlette keeps what the route has parsed
    if manager.enable_lora and not any(_listed(request.lora_path)) and isinstance(body, dict):
        request.lora_path = _named_in(body, manager, getattr(http, "scope", {}).get("path", ""))
    names = [name or None for name in _listed(request.lora_path)]
    if not all(isinstance(name, str | None) for name in names):
        raise ValueError("lora_path must be an adapter's name, or in a batch a list of them.")
    if not any(names):
        request.lora_path = None
    elif not manager.enable_lora:
        raise ValueError("lora_path is not supported by this server; launch it with --lora-paths.")
    elif isinstance(request.lora_path, list):
        request.lora_path = names


async def holding(
    proceed: Callable[[], Answers], manager: TokenizerManager, request: Any
) -> Answers:
    _close_extra_key(request)
    with ExitStack() as held:
        held.callback(lambda: manager.lora_registry.let_go(request.lora_id))
        async with aclosing(proceed()) as answers:
            async for answer in answers:
                if _is_last(request, answer):  # the caller need not ask for another
                    held.close()
                yield answer


def _is_last(request: Any, answer: Any) -> bool:
    if request.is_single:
        return bool(answer["meta_info"].get("finish_reason"))
    return isinstance(answer, list)


def _named_in(body: dict[str, Any], manager: TokenizerManager, route: str) -> Any:
    """Several routes drop the adapter, and none takes the bare name that /v1/models lists."""
    model, known = str(body.get("model")), manager.lora_ref_cache
    adapter = model.removeprefix(manager.served_model_name).partition(":")[2].strip()
    if model in known and model != manager.served_model_name:
        return model
    if adapter and (adapter in known or "/v1/" in route):  # Ollama's names have tags
        return adapter
    return body.get("lora_path")


def _close_extra_key(request: Any) -> None:
    """The cache's key is extra_key and then the adapter's id, so none may end like an id."""
    keys = getattr(request, "extra_key", None)
    if keys:
        closed = [f"{key}/" if key and isinstance(key, str) else key for key in _listed(keys)]
        request.extra_key = closed if isinstance(keys, list) else closed[0]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]

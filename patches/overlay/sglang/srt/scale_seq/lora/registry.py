"""The names of the adapters, in the HTTP process. A name means what was last loaded under it."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, KeysView
from typing import TYPE_CHECKING, Any

from sglang.srt.lora.lora_registry import LoRARef, LoRARegistry
from sglang.srt.managers.io_struct import LoadLoRAAdapterReqInput, UnloadLoRAAdapterReqInput
from sglang.srt.scale_seq.lora.evicted import MARK
from sglang.srt.scale_seq.values import listed

if TYPE_CHECKING:
    from sglang.srt.managers.tokenizer_manager import TokenizerManager

Proceed = Callable[[], Awaitable[Any]]
_OURS: Any = object()  # in place of the HTTP request, when we load or unload under the lock


class Registry(LoRARegistry):
    """Counts a request until its answers end, however they do.

    sglang counts it off where it sees it finish. It misses a refused or aborted request, and
    counts some twice, and an unload then waits for ever.
    """

    def __init__(self, refs: list[LoRARef]) -> None:
        super().__init__(refs)
        self._uses: Counter[str | None] = Counter()
        self._changed = asyncio.Event()
        self.changing = asyncio.Lock()
        self.evicted: set[str] = set()
        self.unloaded: set[str] = set()  # by a client, whether or not a request has loaded it since
        self.wanted: set[str] = set()  # by the request whose adapters are being brought back

    @property
    def loaded(self) -> KeysView[str]:
        return dict.keys(self._registry)

    async def register(self, ref: LoRARef) -> None:
        self.evicted.discard(ref.lora_name)
        fields = {name: getattr(ref, name) for name in ("lora_id", "lora_name", "pinned")}
        await super().register(LoRARef(**fields, lora_path=ref.lora_path.removeprefix(MARK)))

    async def lru_lora_name(self, exclude_pinned: bool = False) -> str | None:
        """sglang asks only for the adapter that it is about to evict."""
        unpinned = [name for name, ref in self._registry.items() if not ref.pinned]
        name = min(unpinned, key=lambda name: name in self.wanted, default=None)
        self.evicted.update(filter(None, [name]))
        return name

    async def unregister(self, lora_name: str) -> str:
        return MARK * (lora_name in self.evicted) + str(await super().unregister(lora_name))

    async def acquire(self, lora_name: Any) -> Any:
        """It never suspends, so no unload comes between the look-up and the count."""
        ids = [name and self._look_up(name) for name in listed(lora_name)]
        self._uses.update(ids)
        return ids if isinstance(lora_name, list) else ids[0]

    async def release(self, lora_id: Any) -> None:
        """See `let_go`."""

    def let_go(self, lora_id: Any) -> None:
        self._uses -= Counter(listed(lora_id))
        self._changed.set()

    async def wait_for_unload(self, lora_id: str) -> None:
        while self._uses[lora_id := lora_id.removeprefix(MARK)]:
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


async def resolve(proceed: Proceed, manager: TokenizerManager, request: Any) -> None:
    """Bring back the request's adapters. Nothing suspends between the last look and the count."""
    registry, names = manager.lora_registry, set(filter(None, listed(request.lora_path)))
    if names <= manager.lora_ref_cache.keys() and not names <= registry.loaded:
        async with registry.changing:
            registry.wanted = names
            try:
                for name in sorted(names - registry.loaded):
                    await _bring_back(manager, name)
            finally:
                registry.wanted = set()
    await proceed()


async def load(proceed: Proceed, manager: TokenizerManager, message: Any, http: Any) -> Any:
    """An adapter that only a request has loaded again gives way."""
    if http is _OURS or not manager.enable_lora:
        return await proceed()
    registry, name = manager.lora_registry, message.lora_name
    async with registry.changing:
        if name in registry.unloaded and name in registry.loaded:
            await manager.unload_lora_adapter(UnloadLoRAAdapterReqInput(lora_name=name), _OURS)
        if (reply := await proceed()).success:
            registry.unloaded.discard(name)
        return reply


async def unload(proceed: Proceed, manager: TokenizerManager, message: Any, http: Any) -> Any:
    if http is _OURS or not manager.enable_lora:
        return await proceed()
    registry, name = manager.lora_registry, message.lora_name
    async with registry.changing:
        if name in registry.evicted:  # so that the ranks drop their files
            await _bring_back(manager, name)
        if (reply := await proceed()).success:
            registry.unloaded.add(name)
        return reply


async def _bring_back(manager: TokenizerManager, name: str) -> None:
    """An evicted adapter as it was loaded, and an unloaded one from its path."""
    ref = manager.lora_ref_cache[name]
    path = MARK * (name in manager.lora_registry.evicted) + ref.lora_path
    message = LoadLoRAAdapterReqInput(lora_name=name, lora_path=path, pinned=bool(ref.pinned))
    reply = await manager.load_lora_adapter(message, _OURS)
    manager.lora_ref_cache[name] = ref
    if not reply.success:
        raise ValueError(f"The adapter {name} cannot be loaded again: {reply.error_message}")

"""In the HTTP process: a load stands only if every replica read the same files.

A reply has no field for their checksum, so that of a load which succeeds has it as its error.
"""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING, Any

from sglang.srt.managers.io_struct import (
    LoadLoRAAdapterReqInput,
    LoRAUpdateOutput,
    UnloadLoRAAdapterReqInput,
)
from sglang.srt.scale_seq.folders import CHANGED
from sglang.srt.scale_seq.lora.evicted import MARK

if TYPE_CHECKING:
    from sglang.srt.managers.tokenizer_manager import TokenizerManager

_SECONDS_BEFORE_RETRY = (0.25, 0.5, 1.0)


class Communicator:
    """Stands before sglang's, which sends a message to each replica and returns their replies."""

    def __init__(self, send: Any) -> None:
        self._send = send

    def __getattr__(self, name: str) -> Any:
        return getattr(self._send, name)

    async def __call__(self, message: Any) -> list[LoRAUpdateOutput]:
        reply = await self._on_all_or_none(message)
        for seconds in _SECONDS_BEFORE_RETRY:
            if CHANGED in (reply.error_message or ""):
                await asyncio.sleep(seconds)
                reply = await self._on_all_or_none(message)
        return [reply]

    async def _on_all_or_none(self, message: Any) -> LoRAUpdateOutput:
        replies = await self._send(message)
        reply = min(replies, key=lambda each: each.success)
        differ = any(each.error_message != reply.error_message for each in replies)
        fault = "" if reply.success else reply.error_message
        loaded = any(each.success for each in replies)
        if differ and loaded and not isinstance(message, UnloadLoRAAdapterReqInput):
            is_path = isinstance(message, LoadLoRAAdapterReqInput)
            lora_id = MARK * (is_path and message.lora_path.startswith(MARK)) + message.lora_id
            undo = UnloadLoRAAdapterReqInput(lora_name=message.lora_name, lora_id=lora_id)
            reply = (await self._send(undo))[0]
            fault = fault or f"Hidden Decoding: cannot load {message.lora_name}: {CHANGED}."
        return LoRAUpdateOutput(
            success=not fault, error_message=fault, loaded_adapters=reply.loaded_adapters
        )


def compare_replies(manager: TokenizerManager) -> None:
    manager.update_lora_adapter_communicator = Communicator(
        manager.update_lora_adapter_communicator
    )

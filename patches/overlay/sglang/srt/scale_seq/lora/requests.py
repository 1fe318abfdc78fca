"""Which adapter a request means, and for how long it holds it. `ValueError` is HTTP 400."""

from __future__ import annotations

from collections.abc import AsyncGenerator
from contextlib import ExitStack, aclosing
from typing import TYPE_CHECKING, Any

from sglang.srt.scale_seq.values import listed

if TYPE_CHECKING:
    from sglang.srt.managers.tokenizer_manager import TokenizerManager

Answers = AsyncGenerator[Any, None]


def settle_names(manager: TokenizerManager, request: Any, body: dict[str, Any], route: str) -> None:
    """An empty name means the base model."""
    if manager.enable_lora and body and not any(listed(request.lora_path)):
        request.lora_path = _named_in(body, manager, route)
    names = [name or None for name in listed(request.lora_path)]
    if not all(isinstance(name, str | None) for name in names):
        raise ValueError("lora_path must be an adapter's name, or in a batch a list of them.")
    if not any(names):
        request.lora_path = None
    elif not manager.enable_lora:
        raise ValueError("lora_path is not supported by this server; launch it with --lora-paths.")
    elif isinstance(request.lora_path, list):
        request.lora_path = names


async def holding(answers: Answers, manager: TokenizerManager, request: Any) -> Answers:
    _close_extra_key(request)
    with ExitStack() as held:
        held.callback(lambda: manager.lora_registry.let_go(request.lora_id))
        async with aclosing(answers):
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
        closed = [f"{key}/" if key and isinstance(key, str) else key for key in listed(keys)]
        request.extra_key = closed if isinstance(keys, list) else closed[0]

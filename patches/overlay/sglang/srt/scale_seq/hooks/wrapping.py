"""Puts one of our functions before, after or around one of sglang's. See `row.Hook`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from typing import Any

Function = Callable[..., Any]


def wrap(target: Function, kind: str, ours: Function) -> Function:
    """The result is a coroutine or an asynchronous generator if `target` is."""
    signature = inspect.signature(target)
    num_wanted = len(inspect.signature(ours).parameters) - (kind == "around")

    first = list(signature.parameters.values())[:num_wanted]

    def wanted(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        if len(args) >= num_wanted:
            return args[:num_wanted]
        return (*args, *[kwargs.get(each.name, each.default) for each in first[len(args) :]])

    def begin(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if kind == "after" or _serves_another_model(args, kwargs):
            return target(*args, **kwargs)
        if kind == "before":
            ours(*wanted(args, kwargs))
            return target(*args, **kwargs)

        def proceed(**changes: Any) -> Any:
            if not changes:
                return target(*args, **kwargs)
            bound = signature.bind(*args, **kwargs)
            bound.arguments.update(changes)
            return target(*bound.args, **bound.kwargs)

        return ours(proceed, *wanted(args, kwargs))

    def end(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if kind == "after" and not _serves_another_model(args, kwargs):
            ours(*wanted(args, kwargs))

    def plain(*args: Any, **kwargs: Any) -> Any:
        result = begin(args, kwargs)
        end(args, kwargs)
        return result

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        result = await begin(args, kwargs)
        end(args, kwargs)
        return result

    async def generator(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        # Callers catch errors around the first item, and not around the call.
        async with aclosing(begin(args, kwargs)) as items:
            async for item in items:
                yield item
        end(args, kwargs)

    if inspect.isasyncgenfunction(inspect.unwrap(target)):
        return functools.wraps(target)(generator)
    is_coroutine = inspect.iscoroutinefunction(inspect.unwrap(target))
    return functools.wraps(target)(coroutine if is_coroutine else plain)


def _serves_another_model(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """One process may hold several engines. The first argument tells, if it has a model config."""
    owner = args[0] if args else next(iter(kwargs.values()), None)
    return not getattr(getattr(owner, "model_config", owner), "is_scale_seq", True)

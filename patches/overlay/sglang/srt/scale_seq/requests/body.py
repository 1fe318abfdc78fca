"""Bounds an HTTP request's body before a route reads it, and keeps long texts off the event loop.

The chat routes tokenise in the middle of a synchronous function. So a long text ends that attempt,
is tokenised in a thread, and the route starts again with the tokens at hand.
"""

from __future__ import annotations

import asyncio
import functools
import threading
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from fastapi import HTTPException, Request
from fastapi.responses import ORJSONResponse, Response
from pydantic import BaseModel

from sglang.srt.scale_seq import switches
from sglang.srt.scale_seq.requests import limits
from sglang.srt.scale_seq.requests.pacing import LONG_TEXT, breathe

if TYPE_CHECKING:
    from starlette.types import ASGIApp, Message, Receive, Scope, Send

    from sglang.srt.managers.tokenizer_manager import TokenizerManager

_CARRY_WEIGHTS = ("/update_weights_from_tensor", "/load_lora_adapter_from_tensors")
_ONLY_COUNT = ("/tokenize", "/detokenize", "/count_tokens")
_PROMPTS = ("text", "input_ids", "input_embeds", "prompt", "input", "items", "query", "tokens")
_CONVERSATION = ("messages", "system", "instructions", "tools")
_LARGE_BODY = 2**20


@dataclass
class _Exchange:
    manager: TokenizerManager
    thread: int = field(default_factory=threading.get_ident)
    can_restart: bool = True
    may_be_refused: bool = False
    encoded: dict[tuple[str, str], Any] = field(default_factory=dict)


class _LongText(BaseException):
    """It passes the routes' handlers of errors, and holds a key and the work."""


_exchange: ContextVar[_Exchange | None] = ContextVar("exchange", default=None)


def guard_routes(state: Any) -> None:
    """Inside the middleware, so that a key is checked first and errors get each API's form."""
    from sglang.srt.entrypoints.http_server import app

    manager = state.tokenizer_manager
    if not getattr(getattr(manager, "model_config", None), "is_scale_seq", False):
        return
    app.router.middleware_stack = functools.partial(_serve, app.router.middleware_stack, manager)
    if encode := getattr(manager.tokenizer, "_encode_plus", None):
        manager.tokenizer._encode_plus = functools.partial(_encode, encode)


def note_arrival(may_be_refused: bool) -> None:
    """While it may be refused, a stream's headers wait for its first event."""
    if exchange := _exchange.get():
        exchange.can_restart, exchange.may_be_refused = False, may_be_refused


async def check_json(proceed: Callable[[], Awaitable[Any]], http: Request) -> Any:
    is_new, exchange = not hasattr(http, "_json"), _exchange.get()
    body = await proceed()
    if is_new and exchange and isinstance(body, dict):
        check = functools.partial(_check_fields, exchange.manager, body, http.scope["path"])
        try:
            if len(await http.body()) > _LARGE_BODY:
                await asyncio.gather(asyncio.to_thread(check), breathe())
            else:
                check()
        except ValueError as error:
            raise HTTPException(400, str(error)) from None
    return body


async def count_in_thread(proceed: Callable[[], Any], _serving: Any) -> Response:
    """For the routes that only tokenise or detokenise, and share nothing with the event loop."""
    reply = await asyncio.to_thread(asyncio.run, proceed())
    return reply if isinstance(reply, Response) else ORJSONResponse(reply.model_dump())


async def encode_reply(proceed: Callable[[], Awaitable[Any]]) -> Any:
    reply = await proceed()
    if _exchange.get() and isinstance(reply, BaseModel):
        return Response(reply.model_dump_json(by_alias=True), media_type="application/json")
    return reply


async def _serve(
    routes: ASGIApp, manager: TokenizerManager, scope: Scope, receive: Receive, send: Send
) -> None:
    if scope.get("method") not in ("POST", "PUT") or scope["path"].endswith(_CARRY_WEIGHTS):
        _exchange.set(None)
        return await routes(scope, receive, send)
    if (body := await _read(Request(scope, receive))) is None:
        return None
    _exchange.set(exchange := _Exchange(manager))
    unread: list[Message] = []
    held: list[Message] = []

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    async def reply(message: Message) -> None:
        nonlocal send
        exchange.can_restart = False
        if exchange.may_be_refused and message.get("status") == 200:
            held.append(message)
            return
        if held and message.get("body", b"").startswith(b'data: {"error"'):
            error = message["body"].removeprefix(b"data: ").strip()
            refusal = Response(error, 400, media_type="application/json")
            await refusal(scope, receive, send)
            send = _drop
        while held:
            await send(held.pop())
        await send(message)

    while True:
        unread[:] = [{"type": "http.request", "body": body}]
        try:
            return await routes(dict(scope) if exchange.encoded else scope, replay, reply)
        except _LongText as long_text:
            key, encode = long_text.args
            exchange.encoded[key] = await asyncio.to_thread(encode)


async def _drop(message: Message) -> None:
    pass


async def _read(http: Request) -> bytes | None:
    """None if the client has left."""
    factor, chunks, num_bytes, num_values = switches.body_limit_factor(), [], 0, 0
    declared = int(http.headers.get("content-length") or 0)
    while (message := await http.receive())["type"] == "http.request":
        chunks.append(chunk := message.get("body", b""))
        num_bytes += len(chunk)
        num_values += sum(map(chunk.count, (b",", b"[", b"{")))
        try:
            limits.BODY_BYTES.check(max(declared, num_bytes), factor * limits.BODY_BYTES.most)
            limits.BODY_VALUES.check(num_values, factor * limits.BODY_VALUES.most)
        except ValueError as error:
            raise HTTPException(400, str(error)) from None
        if not message.get("more_body"):
            if num_bytes > _LARGE_BODY:
                await breathe()
            return b"".join(chunks)
    return None


def _check_fields(manager: TokenizerManager, body: dict[str, Any], route: str) -> None:
    """What a route would work on before the request arrives at the tokenizer manager."""
    for name in body.keys() - {*_PROMPTS, "messages"}:
        limits.NESTING.check(limits.depth(body[name]))
    must_fit = not route.endswith(_ONLY_COUNT)
    is_one_prompt = route.endswith("/responses") or not must_fit
    parts = [body.get(name) for name in (*_CONVERSATION, *(_PROMPTS if is_one_prompt else ()))]
    values = [value for level in limits.levels(parts) for value in level]
    size = sum(len(value) if isinstance(value, str) else not must_fit for value in values)
    limits.check_prompt(manager, size, must_fit)
    turns = list(limits.levels([body.get("messages"), body.get("input") if is_one_prompt else 0]))
    limits.MESSAGES.check(sum(isinstance(x, dict) for level in turns[:5] for x in level))
    query, items = body.get("query"), body.get("items")
    if isinstance(query, str | list) and isinstance(items, list):  # each item gets a copy
        limits.BATCH_CHARACTERS.check(len(query) * len(items) * (1 if type(query) is str else 4))


def _encode(encode: Callable[..., Any], text: Any, *args: Any, **options: Any) -> Any:
    work, exchange = functools.partial(encode, text, *args, **options), _exchange.get()
    if not (exchange and isinstance(text, str) and len(text) > LONG_TEXT):
        return work()
    if (key := (text, repr((args, options)))) in exchange.encoded:
        return exchange.encoded[key]
    if exchange.can_restart and exchange.thread == threading.get_ident():
        raise _LongText(key, work)
    return work()

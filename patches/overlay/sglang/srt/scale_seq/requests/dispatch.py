"""Sends a large request's parts to the scheduler, a bounded number of answers at a time.

The scheduler's work on a step, and on an abort, grows with the requests that it holds.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import aclosing
from typing import TYPE_CHECKING, Any, NamedTuple

from sglang.srt.scale_seq.lora.requests import Answers
from sglang.srt.scale_seq.requests.pacing import Pace
from sglang.srt.scale_seq.values import listed

if TYPE_CHECKING:
    from sglang.srt.managers.tokenizer_manager import TokenizerManager

_ANSWERS_IN_FLIGHT = 1024  # for each replica
_QUEUED_CHUNKS = 64


class Part(NamedTuple):
    """Some samples of one prompt."""

    request: Any
    rid: str
    prompt_rid: str  # the one that the client knows
    first: int  # the index of its first answer
    num_answers: int


class Dispatch:
    def __init__(
        self, serve: Callable[[Any], Answers], manager: TokenizerManager, parts: list[Part]
    ) -> None:
        if len({part.rid for part in parts}) < len(parts):
            raise ValueError("Duplicate request IDs in one batch; give each prompt its own rid.")
        self.manager, self._serve, self._parts = manager, serve, parts
        self._queue: asyncio.Queue[Any] = asyncio.Queue(_QUEUED_CHUNKS)
        self._room = asyncio.Semaphore(_ANSWERS_IN_FLIGHT * manager.server_args.dp_size)
        self._running: dict[str, tuple[Part, asyncio.Task[None]]] = {}
        self._aborted: set[str] = set()

    async def chunks(self) -> Answers:
        """Every part's answers or chunks, each with its `index`. One that fails ends them all."""
        starting, num_left, pace = asyncio.create_task(self._start()), len(self._parts), Pace()
        _open.add(self)
        try:
            while num_left:
                item = await self._queue.get()
                if isinstance(item, Exception):
                    raise item
                if item is None:
                    num_left -= 1
                else:
                    yield item
                    await pace.step()
        finally:
            _open.discard(self)
            starting.cancel()
            for part, task in list(self._running.values()):
                self._abort(part)
                task.cancel()

    def note_abort(self, rid: str, abort_all: bool) -> None:
        if abort_all:
            self._aborted.update(part.prompt_rid for part in self._parts)
        elif rid not in self._aborted:
            self._aborted.add(rid)
            for part, _ in list(self._running.values()):
                if part.prompt_rid == rid != part.rid:
                    self._abort(part)

    def _abort(self, part: Part) -> None:
        if part.rid in self.manager.rid_to_state or part.num_answers > 1:
            self.manager.abort_request(part.rid)

    async def _start(self) -> None:
        pace = Pace()
        for part in self._parts:
            for _ in range(part.num_answers):
                await self._room.acquire()
            self._running[part.rid] = part, asyncio.create_task(self._run(part))
            await asyncio.sleep(0)
            if part.prompt_rid in self._aborted:  # sglang writes its reply
                self._abort(part)
            await pace.step()

    async def _run(self, part: Part) -> None:
        try:
            async with aclosing(self._serve(part.request)) as results:
                async for result in results:
                    for place, answer in enumerate(listed(result)):
                        answer["index"] = part.first + answer.get("index", place)
                        await self._queue.put(answer)
        except Exception as error:
            await self._queue.put(error)
        del self._running[part.rid]
        for _ in range(part.num_answers):
            self._room.release()
        await self._queue.put(None)


_open: set[Dispatch] = set()


def note_abort(manager: TokenizerManager, rid: str, abort_all: bool) -> None:
    for dispatch in _open:
        if dispatch.manager is manager:
            dispatch.note_abort(rid, abort_all)

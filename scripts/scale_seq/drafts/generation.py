"""Keeps the server busy with prompts, until the time or the disk is used up."""

from __future__ import annotations

import asyncio
import functools
import itertools
import random
import time
import uuid
from typing import Any

import aiohttp

from scale_seq.drafts.clock import Clock
from scale_seq.drafts.prompts import Ids, Prompts
from scale_seq.drafts.samples import (
    HELD_OUT,
    MOST_NEW_TOKENS,
    MOST_PROMPT_TOKENS,
    TRAINING,
    Samples,
)
from scale_seq.drafts.server import Server
from scale_seq.errors import ToolError
from sglang.srt.scale_seq.states.settings import FIELD

_TEMPERATURE = 0.7
_HELD_OUT_EVERY = 8  # samples, until there are enough
_SHORT_SAMPLE_TOKENS = 200  # the pool holds at most as many requests as it does of these
_TICK_SECONDS = 0.25
_TICKS_A_REFRESH = 8
_SAVING_SECONDS = 60


class Generation:
    def __init__(
        self,
        server: Server,
        prompts: Prompts,
        samples: Samples,
        clock: Clock,
        room_tokens: float,
        num_held_out: int,  # that are still wanted
    ) -> None:
        self._server, self._prompts, self._samples, self._clock = server, prompts, samples, clock
        self._room_tokens, self._num_held_out = room_tokens, num_held_out
        self._num_begun = 0
        self._is_ending = self._is_aborting = self.filled_the_disk = False
        self.num_tokens, self.seconds = 0, 0.0  # of the answers, once the server was up

    async def run(self, share: float, most_seconds: float) -> None:
        """For this share of the time that is left once the server is up."""
        connector, timeout = (
            aiohttp.TCPConnector(limit=0, force_close=True),
            aiohttp.ClientTimeout(),
        )
        async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
            self._call = functools.partial(self._server.call, session)
            if (info := await self._await_start()) is None:
                return
            pool_tokens, began = info["max_total_num_tokens"], time.monotonic()
            self._longest = min(self._server.context, info["max_req_input_len"]) - 2
            count = min(info["max_running_requests"], pool_tokens // _SHORT_SAMPLE_TOKENS + 2)
            workers = [asyncio.create_task(self._work()) for _ in range(count)]
            try:
                await self._watch(workers, min(share * self._clock.left(), most_seconds))
                await self._await_files()
            except aiohttp.ClientError as error:
                await asyncio.sleep(_TICK_SECONDS)
                self._server.raise_if_dead()
                raise ToolError(f"The server did not answer ({error!r}). Run this again.") from None
            finally:
                self.seconds = time.monotonic() - began
                for worker in workers:
                    worker.cancel()
                await asyncio.gather(*workers, return_exceptions=True)

    async def _await_start(self) -> Any:
        while not self._clock.is_stopped:
            self._server.raise_if_dead()
            self._clock.show("Starting the server")
            try:
                return await self._call("/server_info")
            except aiohttp.ClientConnectionError:
                await asyncio.sleep(_TICK_SECONDS)
        return None

    async def _watch(self, workers: list[asyncio.Task[None]], seconds: float) -> None:
        """An aborted request saves what it has, so no answer is lost at the end."""
        deadline, running = time.monotonic() + seconds, set(workers)
        for tick in itertools.count():
            done, running = await asyncio.wait(running, timeout=_TICK_SECONDS)
            for worker in done:
                worker.result()
            if not running:
                self.filled_the_disk = not self._is_ending
                return
            self._server.raise_if_dead()
            self._clock.show(f"Generating: {self.num_tokens:,} tokens")
            self._is_ending = self._clock.is_stopped or time.monotonic() > deadline
            if self._is_ending or tick % _TICKS_A_REFRESH == 0:
                self._samples.refresh()
            if self._clock.is_stopped or (self._is_ending and self._samples.are_enough()):
                self._is_aborting = True
                await self._call("/abort_request", {"abort_all": True})

    async def _work(self) -> None:
        while True:
            is_held_out = self._num_held_out > 0 and self._num_begun % _HELD_OUT_EVERY == 0
            self._num_begun, self._num_held_out = (
                self._num_begun + 1,
                self._num_held_out - is_held_out,
            )
            prompt = await self._prompts.next(is_held_out, self._write)
            ids = _without_middle(prompt.ids, min(MOST_PROMPT_TOKENS, self._longest // 2))
            new_tokens = min(MOST_NEW_TOKENS, self._longest - len(ids))
            if self._room_tokens < len(ids) + new_tokens:
                return
            is_greedy = is_held_out or (not prompt.may_recur and random.random() < 0.5)
            name = f"{HELD_OUT if is_held_out else TRAINING}-{uuid.uuid4().hex}"
            self._room_tokens -= len(ids) + new_tokens
            answer = await self._generate(ids, new_tokens, 0 if is_greedy else _TEMPERATURE, name)
            self._room_tokens += new_tokens - len(answer)
            self.num_tokens += len(answer)
            if self._is_ending:
                return

    async def _write(self, ids: Ids, new_tokens: int) -> Ids:
        written = await self._generate(ids, min(new_tokens, self._longest - len(ids)), 1.0)
        return [token for token in written if token not in self._prompts.stop_ids]

    async def _generate(self, ids: Ids, new_tokens: int, temperature: float, name: str = "") -> Ids:
        if self._is_aborting:
            return []
        sampling = {
            "max_new_tokens": new_tokens,
            "temperature": temperature,
            "stop_token_ids": self._prompts.stop_ids,
            "custom_params": {FIELD: True} if name else None,
        }
        body = {"input_ids": ids, "sampling_params": sampling, "rid": name or None}
        return list((await self._call("/generate", body)).get("output_ids") or ())

    async def _await_files(self) -> None:
        """The server saves in order, so the file of one more request comes last."""
        self._is_aborting, name = False, f"last-{uuid.uuid4().hex}"
        await self._generate([0], 1, 0, name)
        file, deadline = (
            self._samples.folder / f"{name}.safetensors",
            time.monotonic() + _SAVING_SECONDS,
        )
        while not file.exists() and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
        file.unlink(missing_ok=True)


def _without_middle(ids: Ids, most: int) -> Ids:
    return ids if len(ids) <= most else ids[: most // 2] + ids[-(most // 2) :]

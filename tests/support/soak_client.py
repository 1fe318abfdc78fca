"""Plays the soak's conversations against a server, and counts what happened to them."""

import asyncio
import json
import time
import uuid

import aiohttp

from support.server import REQUEST_SECONDS, Completion, generate_body


class Client:
    """Adds to the counter `events`, and hands every answer that has tokens to `compare`."""

    def __init__(self, server, concurrency, events, compare):
        self.url, self.concurrency = server.url, concurrency
        self.chunk = server.info["chunked_prefill_size"]
        self.events, self.compare = events, compare
        self.usual_seconds = 0.1  # a running mean, so that patience fits any device

    async def play(self, conversations):
        waiting = iter(conversations)

        async def user():
            for turns in waiting:
                history = []
                for turn in turns:
                    history = await self._request(turn, history + turn.text)

        async with aiohttp.ClientSession(
            self.url,
            # A kept connection could be closed by the server just as it is used again.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(total=REQUEST_SECONDS),
            read_bufsize=2**20,
        ) as self.session:
            await asyncio.gather(*(user() for _ in range(self.concurrency)))

    async def _request(self, turn, prompt):
        """Returns the prompt and whatever output arrived."""
        if turn.flushes:
            async with self.session.post("/flush_cache") as response:
                assert response.status in (200, 400), await response.text()
                self.events["flushes asked for under load"] += 1
        score_from = min(int(len(prompt) * (1 - turn.scored_share)), len(prompt) - 1)
        body = generate_body(prompt, turn.new_tokens, score_from, rid=uuid.uuid4().hex)
        if not turn.scored:
            del body["return_logprob"], body["logprob_start_len"]
        body["stream"] = turn.manner.endswith("stream")
        if turn.stop_ids:
            body["sampling_params"] |= {"ignore_eos": False, "stop_token_ids": turn.stop_ids}
        self.events["requests"] += 1
        answer = await self._exchange(turn, body)
        if answer is None:
            return prompt
        meta = answer["meta_info"]
        if meta["finish_reason"]["type"] == "abort":
            assert turn.manner.startswith("abort"), f"aborted unasked: {meta['finish_reason']}"
            self.events["aborts"] += 1
            if meta.get("output_token_logprobs"):
                self.compare(Completion.parse(prompt, answer))
            return prompt
        completion = Completion.parse(prompt, answer)
        _check_lengths(turn, completion, score_from)
        self._count(body, completion)
        self.compare(completion)
        return completion.ids

    async def _exchange(self, turn, body):
        """The last answer, or None after a hang-up."""
        start, first_chunk = time.monotonic(), asyncio.Event()
        reading = asyncio.ensure_future(self._read(body, first_chunk))
        if turn.manner in ("wait", "stream"):
            answer = await reading
            self.usual_seconds += 0.05 * (time.monotonic() - start - self.usual_seconds)
            return answer
        moment = asyncio.ensure_future(
            first_chunk.wait()
            if body["stream"]
            else asyncio.sleep(turn.patience * self.usual_seconds)
        )
        await asyncio.wait([reading, moment], return_when=asyncio.FIRST_COMPLETED)
        moment.cancel()
        if turn.manner.startswith("abort"):
            async with self.session.post("/abort_request", json={"rid": body["rid"]}) as response:
                assert response.ok, await response.text()
        elif reading.cancel():
            self.events["hang-ups"] += 1
            return None
        return await reading

    async def _read(self, body, first_chunk):
        async with self.session.post("/generate", json=body) as response:
            assert response.ok, f"HTTP {response.status} for {body}: {await response.text()}"
            if not body["stream"]:
                return await response.json()
            last = None
            async for line in response.content:
                if line.startswith(b"data: {"):  # each chunk repeats all that came before it
                    last = line
                    first_chunk.set()
            answer = json.loads(last.removeprefix(b"data: "))
            assert "meta_info" in answer, f"{answer} for {body}"
            return answer

    def _count(self, body, completion):
        meta = completion.meta
        self.events.update(
            {
                "finished": 1,
                "streamed": body["stream"],
                "ended by a stop token": meta["finish_reason"]["type"] == "stop",
                "prefix hits": meta["cached_tokens"] > 0,
                "fresh prompts": meta["cached_tokens"] == 0,
                "chunked prompts": len(completion.prompt) - meta["cached_tokens"] > self.chunk,
                "retractions": meta["num_retractions"],
            }
        )


def _check_lengths(turn, completion, score_from):
    meta, num_prompt, num_output = completion.meta, len(completion.prompt), len(completion.output)
    found = f"{turn} gave {meta}"
    assert (meta["prompt_tokens"], meta["completion_tokens"]) == (num_prompt, num_output), found
    num_scored = num_prompt - 1 - score_from + num_output if turn.scored else 0
    assert len(completion.logprobs) == num_scored, found
    assert not set(completion.output[:-1]) & set(turn.stop_ids), found
    if meta["finish_reason"]["type"] == "stop":
        assert turn.stop_ids and 0 < num_output <= turn.new_tokens, found
    else:
        assert num_output == turn.new_tokens, found

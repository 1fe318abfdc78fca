"""A large request is taken in a prompt at a time, with pauses for other clients' replies.

sglang would tokenise, copy and send a whole batch in one go, and its scheduler queue it in one go.
"""

from __future__ import annotations

import asyncio
import copy
from collections.abc import Callable, Iterator
from contextlib import aclosing
from typing import TYPE_CHECKING, Any

from sglang.srt.scale_seq.lora.requests import Answers
from sglang.srt.scale_seq.requests import limits
from sglang.srt.scale_seq.requests.pacing import LONG_TEXT, Pace
from sglang.srt.scale_seq.requests.values import listed

if TYPE_CHECKING:
    from sglang.srt.managers.tokenizer_manager import TokenizerManager

MOST_SAMPLES = 512  # of one part
_QUEUED_CHUNKS = 64


async def answers(
    serve: Callable[[Any], Answers],
    manager: TokenizerManager,
    request: Any,
    num_samples: int,
    is_limited: bool,
) -> Answers:
    """As `generate_request` gives them. Every prompt is judged before the first is sent."""
    prompts = _split(request)
    if hasattr(request, "return_logprob"):
        await _tokenize(manager, prompts, num_samples if is_limited else 0)
    if request.is_single and num_samples == 1:
        results = serve(request)
    else:
        request.is_single, request.rid = False, [prompt.rid for prompt in prompts]
        chunks = _merged(serve, manager, list(_parts(prompts, num_samples)))
        results = chunks if getattr(request, "stream", False) else _collected(chunks)
    async with aclosing(results):
        async for result in results:
            yield result


def _split(request: Any) -> list[Any]:
    """One request a prompt, each with one sample."""
    given = request.sampling_params
    without_n = [{k: v for k, v in each.items() if k != "n"} for each in listed(given or {})]
    request.sampling_params = without_n if isinstance(given, list) else without_n[0]
    request.normalize_batch_and_arguments()
    return [request] if request.is_single else [request[i] for i in range(request.batch_size)]


async def _tokenize(manager: TokenizerManager, prompts: list[Any], num_samples: int) -> None:
    """With a `num_samples` of 0, the log-probabilities have no limit."""
    pace, num_logprobs, open_ended = Pace(), 0, []
    longest = manager.max_req_input_len - 1
    for prompt in prompts:
        await pace.step()
        if prompt.text and manager.tokenizer is not None:
            is_long = len(prompt.text) > LONG_TEXT
            encode = manager.tokenizer.encode
            ids = await asyncio.to_thread(encode, prompt.text) if is_long else encode(prompt.text)
            prompt.text, prompt.input_ids = None, ids
        if prompt.input_ids is not None:
            manager._validate_one_request(prompt, prompt.input_ids)
        num_tokens = len(prompt.input_ids or prompt.input_embeds or ())
        room = longest - num_tokens
        scored = longest if prompt.session_params else num_tokens  # a turn also has its history
        num_logprobs += num_samples * limits.count_logprobs(prompt, scored, room)
        limits.LOGPROBS.check(num_logprobs)
        if prompt.return_logprob and prompt.sampling_params.get("max_new_tokens", 0) is None:
            open_ended.append((prompt, room))
    if a_step := num_samples * sum(limits.count_alternatives(each) for each, _ in open_ended):
        limits.LOGPROBS.check(num_logprobs + a_step)
        most = (limits.LOGPROBS.most - num_logprobs) // a_step
        for prompt, room in open_ended:
            if most < room:
                prompt.sampling_params = prompt.sampling_params | {"max_new_tokens": most}


def _parts(prompts: list[Any], num_samples: int) -> Iterator[tuple[int, Any]]:
    """Each with the index of its first answer."""
    for place, prompt in enumerate(prompts):
        for first in range(0, num_samples, MOST_SAMPLES):
            part = copy.copy(prompt)
            if num_samples > 1:
                part.rid = f"{prompt.rid}_{first}" if first else prompt.rid
                count = min(MOST_SAMPLES, num_samples - first)
                part.sampling_params = _from_sample(prompt.sampling_params, first) | {"n": count}
            yield place * num_samples + first, part


def _from_sample(sampling: dict[str, Any], first: int) -> dict[str, Any]:
    """From 1.0.1 on, each sample of a seeded request has a seed of its own."""
    from sglang.srt.sampling.sampling_params import SamplingParams

    if sampling.get("sampling_seed") is None or not hasattr(SamplingParams, "for_sample"):
        return sampling
    moved = SamplingParams(sampling_seed=sampling["sampling_seed"]).for_sample(first)
    return sampling | {"sampling_seed": moved.sampling_seed}


async def _merged(
    serve: Callable[[Any], Answers], manager: TokenizerManager, parts: list[tuple[int, Any]]
) -> Answers:
    """Every part's answers or chunks, each with its `index`. One that fails ends them all."""
    queue: asyncio.Queue[Any] = asyncio.Queue(_QUEUED_CHUNKS)
    running: dict[str, asyncio.Task[None]] = {}

    async def run(first: int, part: Any, rid: str) -> None:
        try:
            async with aclosing(serve(part)) as results:
                async for result in results:
                    for place, answer in enumerate(listed(result)):
                        answer["index"] = first + answer.get("index", place)
                        await queue.put(answer)
        except Exception as error:
            await queue.put(error)
        del running[rid]
        await queue.put(None)

    async def start() -> None:
        pace = Pace()
        for first, part in parts:
            running[part.rid] = asyncio.create_task(run(first, part, part.rid))
            await asyncio.sleep(0)
            await pace.step()

    if len({part.rid for _, part in parts}) < len(parts):
        raise ValueError("Duplicate request IDs in one batch; give each prompt its own rid.")
    starting, num_left, pace = asyncio.create_task(start()), len(parts), Pace()
    try:
        while num_left:
            item = await queue.get()
            if isinstance(item, Exception):
                raise item
            if item is None:
                num_left -= 1
            else:
                yield item
                await pace.step()
    finally:
        starting.cancel()
        for rid, task in list(running.items()):
            if rid in manager.rid_to_state:
                manager.abort_request(rid)
            task.cancel()


async def _collected(chunks: Answers) -> Answers:
    async with aclosing(chunks):
        by_index = {answer.pop("index"): answer async for answer in chunks}
    yield [by_index[index] for index in range(len(by_index))]

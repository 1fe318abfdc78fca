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
from sglang.srt.scale_seq.requests.dispatch import Dispatch, Part
from sglang.srt.scale_seq.requests.pacing import LONG_TEXT, Pace, breathe
from sglang.srt.scale_seq.values import listed

if TYPE_CHECKING:
    from sglang.srt.managers.tokenizer_manager import TokenizerManager

MOST_SAMPLES = 256  # of one part


async def answers(
    serve: Callable[[Any], Answers],
    manager: TokenizerManager,
    request: Any,
    num_samples: int,
    is_limited: bool,
) -> Answers:
    """As `generate_request` gives them. Every prompt is judged before the first is sent."""
    await breathe()
    prompts = _split(request)
    if hasattr(request, "return_logprob"):
        await _tokenize(manager, prompts, num_samples if is_limited else 0)
    if request.is_single and num_samples == 1:
        results = serve(request)
    else:
        chunks = Dispatch(serve, manager, list(_parts(prompts, num_samples))).chunks()
        request.is_single, request.rid = False, [prompt.rid for prompt in prompts]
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


def _parts(prompts: list[Any], num_samples: int) -> Iterator[Part]:
    for place, prompt in enumerate(prompts):
        for first in range(0, num_samples, MOST_SAMPLES):
            part, count = copy.copy(prompt), min(MOST_SAMPLES, num_samples - first)
            if num_samples > 1:
                part.rid = f"{prompt.rid}_{first}" if first else prompt.rid
                part.sampling_params = _from_sample(prompt.sampling_params, first) | {"n": count}
            yield Part(part, part.rid, prompt.rid, place * num_samples + first, count)


def _from_sample(sampling: dict[str, Any], first: int) -> dict[str, Any]:
    """From 1.0.1 on, each sample of a seeded request has a seed of its own."""
    from sglang.srt.sampling.sampling_params import SamplingParams

    if sampling.get("sampling_seed") is None or not hasattr(SamplingParams, "for_sample"):
        return sampling
    moved = SamplingParams(sampling_seed=sampling["sampling_seed"]).for_sample(first)
    return sampling | {"sampling_seed": moved.sampling_seed}


async def _collected(chunks: Answers) -> Answers:
    async with aclosing(chunks):
        by_index = {answer.pop("index"): answer async for answer in chunks}
    yield [by_index[index] for index in range(len(by_index))]

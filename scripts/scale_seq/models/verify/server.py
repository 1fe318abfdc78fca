"""What a running server says about itself, and its scores for one short conversation."""

from __future__ import annotations

import math
import random
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import requests

from scale_seq.errors import ToolError

MIN_TOKENS = 8
_TOP_TOKENS = 4  # A greedy token is often certain under any weights; its runners-up are not.
_CONNECT_SECONDS = 10
_CLASSIFIED = 32  # texts
# Whatever the server prefers, its scores must be the model's own.
_SAMPLING = {
    "n": 1,
    "temperature": 0,
    "ignore_eos": True,
    "min_new_tokens": 0,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
}


class Score(NamedTuple):
    phase: str
    position: int  # of the token that is predicted
    token_id: int  # or a classifier's label
    logprob: float  # or its score


@dataclass
class Transcript:
    """The second turn continues the first, so one pass over `token_ids` checks both."""

    token_ids: list[int] = field(default_factory=list)
    scores: list[Score] = field(default_factory=list)
    num_reused_tokens: int = 0


class Server:
    """Uses /server_info, and /generate or /classify, as any client may."""

    def __init__(self, url: str, api_key: str | None, timeout_seconds: float) -> None:
        url = url.strip().rstrip("/").removesuffix("/v1")
        self.url = url if "://" in url else f"http://{url}"
        self._timeouts = (min(_CONNECT_SECONDS, timeout_seconds), timeout_seconds)
        api_key = (api_key or "").strip()
        if not (api_key.isascii() and api_key.isprintable()):
            raise ToolError("The API key has a character that HTTP cannot send. Copy it again.")
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._dp_rank: int | None = None
        self.info = self._ask("/server_info")
        if not isinstance(self.info.get("max_req_input_len"), int):
            raise ToolError(
                f"{self.url} does not say how long a prompt it takes. Give the URL of one sglang "
                "server, not of a router."
            )
        if self.info.get("disaggregation_mode") in ("prefill", "decode"):
            raise ToolError(
                f"{self.url} is one half of a disaggregated pair, and cannot answer alone. "
                "Verify a server that is launched without --disaggregation-mode."
            )

    def converse(self, num_tokens: int, vocab_size: int, seed: int) -> Transcript:
        """Two turns of random tokens and greedy answers, `num_tokens` in all if they fit."""
        # Only whole pages are reused, so the first turn must fill one.
        num_tokens = max(num_tokens, 2 * (self.info.get("page_size") or 1))
        num_tokens = min(num_tokens, self.info["max_req_input_len"] - 1)
        if num_tokens < MIN_TOKENS:
            raise ToolError(
                f"{self.url} takes prompts of {num_tokens} tokens, and the check needs "
                f"{MIN_TOKENS}. Raise its --max-total-tokens or --context-length."
            )
        ids = random.Random(seed).choices(range(vocab_size), k=num_tokens)
        eighth = num_tokens // 8
        transcript = Transcript()
        self._turn(transcript, ids[: num_tokens - 4 * eighth], eighth + 1, "prefill", "decode")
        phase = "reused prefix"
        self._turn(transcript, ids[-2 * eighth :], eighth - 1, phase, phase)
        return transcript

    def _turn(
        self, so_far: Transcript, added_ids: list[int], num_new_tokens: int, *phases: str
    ) -> None:
        """Extend `so_far`. The phases name the scores of the prompt, and those of the output."""
        # The server reuses nothing that it must score, so the first turn is always computed.
        start = max(len(so_far.token_ids) - 1, 0)
        prompt = so_far.token_ids + added_ids
        body = {
            "input_ids": prompt,
            "sampling_params": {**_SAMPLING, "max_new_tokens": max(num_new_tokens, 1)},
            "return_logprob": True,
            "logprob_start_len": start,
            "top_logprobs_num": _TOP_TOKENS,
            "routed_dp_rank": self._dp_rank,  # Each rank has its own cache.
        }
        answer = self._ask("/generate", body)
        try:
            meta = answer["meta_info"]
            output = [entry[1] for entry in meta["output_token_logprobs"]]
            so_far.token_ids = prompt + output
            # The token at `start` is listed too, without a score.
            own = meta["input_token_logprobs"][1:] + meta["output_token_logprobs"]
            top = meta["input_top_logprobs"][1:] + meta["output_top_logprobs"]
            positions = range(start + 1, len(so_far.token_ids))
            for position, (logprob, *_), likeliest in zip(positions, own, top, strict=True):
                # The first new token comes out of the prefill.
                phase = phases[position > len(prompt)]
                found = {token_id: value for value, token_id, *_ in likeliest}
                found[so_far.token_ids[position]] = logprob
                so_far.scores += [
                    Score(phase, position, token_id, math.nan if value is None else float(value))
                    for token_id, value in found.items()
                ]
            so_far.num_reused_tokens = meta["cached_tokens"]
        except (LookupError, TypeError, ValueError):
            raise ToolError(
                f"{self.url}/generate did not score every token: {str(answer)[:200]}"
            ) from None
        if len(output) < num_new_tokens:
            raise ToolError(
                f"{self.url} ended its answer early: {meta.get('finish_reason')}. Run this again, "
                "or with fewer --tokens."
            )
        if (self.info.get("dp_size") or 1) > 1:
            self._dp_rank = meta.get("dp_rank")

    def classify(self, num_tokens: int, token_ids: list[int], seed: int) -> Transcript:
        """Starts of one random text, from the shortest, so that each may reuse the one before."""
        length = min(num_tokens, self.info["max_req_input_len"] - 1)
        so_far = Transcript(random.Random(seed).choices(token_ids, k=length))
        for end in range(length, 0, -max(length // _CLASSIFIED, 1))[::-1]:
            answer = self._ask("/classify", {"input_ids": so_far.token_ids[:end]})
            so_far.num_reused_tokens = answer["meta_info"].get("cached_tokens", 0)
            so_far.scores += [
                Score("prefill", end, label, math.nan if value is None else value)
                for label, value in enumerate(answer["embedding"])
            ]
        return so_far

    def _ask(self, route: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        url = self.url + route
        try:
            response = requests.request(
                "POST" if body else "GET",
                url,
                json=body,
                headers=self._headers,
                timeout=self._timeouts,
            )
        except requests.ReadTimeout:
            raise ToolError(
                f"{url} gave no answer in {self._timeouts[1]:g} s. If it is busy, raise --timeout."
            ) from None
        except requests.RequestException as error:
            raise ToolError(
                f"Could not reach {url} ({type(error).__name__}). Check --url, and that the server "
                "has started."
            ) from None
        if response.status_code in (401, 403):
            raise ToolError(
                f"{url} answered {response.status_code}. Give the server's key with --api-key."
            )
        if not response.ok:
            raise ToolError(f"{url} answered {response.status_code}: {response.text[:300]!r}")
        try:
            return dict(response.json())
        except (TypeError, ValueError):
            raise ToolError(f"{url} did not answer as sglang does. Check --url.") from None

"""What a trained draft gains on a real model, over prompts that it never saw."""

import json
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from benchmarks import results
from benchmarks.client import Client, together
from benchmarks.errors import UsageError
from benchmarks.runner import Plan, run_plan
from benchmarks.speculation import IN_EVERY_STEP
from benchmarks.workloads import ServerTraits, Workload

PROMPTS = Path(__file__).with_name("prompts.jsonl")

_MOST_NEW_TOKENS = 512
_FLAGS = ("--max-running-requests", "32", "--context-length", "2048", "--skip-server-warmup")
_CHAINS = ("--speculative-num-draft-tokens", "4")


@dataclass(frozen=True)
class Answers(Workload):
    """Each prompt's whole answer, so many at a time."""

    prompts: tuple[list[int], ...]
    at_once: int
    temperature: float = 0

    unit = "tokens a second"
    higher_is_better = True
    is_repeated = False

    async def warm_up(self, client: Client) -> None:
        await self._answer(client, self.prompts[: self.at_once], 16)
        await client.flush_cache()

    async def measure(self, client: Client, traits: ServerTraits) -> float:
        began = time.perf_counter()
        answers = await self._answer(client, self.prompts, _MOST_NEW_TOKENS)
        return float(sum(each["completion_tokens"] for each in answers)) / (
            time.perf_counter() - began
        )

    async def _answer(
        self, client: Client, prompts: tuple[list[int], ...], new_tokens: int
    ) -> list[dict[str, Any]]:
        waiting, answers = iter(prompts), []
        sampling = {"max_new_tokens": new_tokens, "temperature": self.temperature}

        async def ask_in_turn() -> None:
            for prompt in waiting:
                body = {"input_ids": prompt, "sampling_params": sampling}
                answers.append(json.loads(await client.post("/generate", body))["meta_info"])

        await together(ask_in_turn() for _ in range(self.at_once))
        return answers


@dataclass(frozen=True)
class Acceptance(Answers):
    """An answer's first token comes from its prefill, and is not counted."""

    unit = "tokens a step"
    needed_flag = _CHAINS[0]

    async def measure(self, client: Client, traits: ServerTraits) -> float:
        answers = await self._answer(client, self.prompts, _MOST_NEW_TOKENS)
        num_tokens = sum(each["completion_tokens"] - 1 for each in answers)
        return float(num_tokens / sum(each.get("spec_verify_ct", 0) for each in answers))


def measure(plan: Plan) -> results.Run:
    from transformers import AutoTokenizer

    if len(plan.servers) > 1 or plan.servers[0].url or not plan.model:
        raise UsageError("--draft needs --model, and starts its own servers: give at most one")
    tokenizer: Any = AutoTokenizer.from_pretrained(plan.model, trust_remote_code=False)
    rows = map(json.loads, PROMPTS.read_bytes().splitlines())
    chats = [[{"role": "user", "content": row["prompt"]}] for row in rows]
    prompts = tuple(tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"])
    workloads: list[Workload] = [
        Acceptance("greedy", None, prompts, 16),
        Acceptance("temperature-0.7", None, prompts, 16, 0.7),
        Answers("speed-1", None, prompts, 1),
        Answers("speed-32", None, prompts, 32),
    ]
    given = plan.servers[0]
    flags = (*_FLAGS, *given.own_flags)
    eagle = ("--speculative-algorithm", "EAGLE3", "--speculative-draft-model-path", str(plan.draft))
    always = given.env | IN_EVERY_STEP
    servers = [
        replace(given, name="plain", flags=flags),
        replace(given, name="EAGLE3", flags=(*flags, *eagle)),
        replace(given, name="EAGLE3-always", flags=(*flags, *eagle, *_CHAINS), env=always),
        replace(
            given, name="NGRAM-always", flags=(*flags, eagle[0], "NGRAM", *_CHAINS), env=always
        ),
    ]
    return run_plan(replace(plan, servers=servers, workloads=workloads, vocab_size=len(tokenizer)))


def report(run: results.Run) -> str:
    medians, names = results.medians(run), list(run["servers"][-1]["workloads"])

    def cell(server: str, name: str) -> str:
        found, plain = medians.get((server, name)), medians.get(("plain", name))
        if found is None:
            return ""
        return f"{found:.0f} ({found / plain:.2f}x)" if plain else f"{found:.2f}"

    rows = [["Server", *names], ["---"] * (len(names) + 1)]
    rows += [
        [each["name"], *(cell(each["name"], name) for name in names)] for each in run["servers"]
    ]
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    return f"{table}\nTokens a step, and then tokens a second\n"

"""What each KV format costs a real model on real text, against the unquantised server.

The servers return their last hidden states, and the head is applied here, over the whole
vocabulary.
"""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from benchmarks import results, tables
from benchmarks.client import Client
from benchmarks.errors import StepFailed, UsageError
from benchmarks.runner import Plan, run_plan
from benchmarks.workloads import ServerTraits, Workload

LENGTHS = (512, 4096)  # of the passages. Each length gets half of the text.
_EXACT = "auto"
_FORMATS = (_EXACT, "fp8_e4m3", "fp8_e5m2", "int4")
_FLAGS = ("--enable-return-hidden-states", "--disable-radix-cache", "--skip-server-warmup")
_STATES_AT_ONCE = 256


@dataclass
class Passages:
    ids: list[list[int]]
    head: Any
    exact: Any = None
    found: dict[str, tuple[float, float]] = field(default_factory=dict)  # by the KV format

    async def compare(self, client: Client) -> tuple[float, float]:
        import torch

        name = (await client.server_info())["kv_cache_dtype"]
        if name != _EXACT and self.exact is None:
            raise StepFailed("the unquantised server gave no states to compare with")
        if name not in self.found:
            parts = [torch.tensor(await _states(client, passage)) for passage in self.ids]
            states = torch.cat([part.flatten(0, -2) for part in parts])
            if name == _EXACT:
                self.exact = states
            self.found[name] = (0, 1) if name == _EXACT else compare(self.exact, states, self.head)
        return self.found[name]


async def _states(client: Client, ids: list[int]) -> Any:
    body = {"input_ids": ids, "sampling_params": {"max_new_tokens": 1}}
    answer = json.loads(await client.post("/generate", body | {"return_hidden_states": True}))
    return answer["meta_info"]["hidden_states"]


def compare(exact: Any, rounded: Any, head: Any) -> tuple[float, float]:
    """The mean KL divergence, and the share of equal top tokens."""
    divergence = same = 0.0
    for pair in zip(exact.split(_STATES_AT_ONCE), rounded.split(_STATES_AT_ONCE), strict=True):
        p, q = ((states.to(head.device) @ head.T).log_softmax(-1) for states in pair)
        divergence += (p.exp() * (p - q)).sum().item()
        same += (p.argmax(-1) == q.argmax(-1)).sum().item()
    return divergence / len(exact), same / len(exact)


@dataclass(frozen=True)
class Quality(Workload):
    passages: Passages
    index: int  # in the result of `compare`

    is_repeated = False

    async def measure(self, client: Client, traits: ServerTraits) -> float:
        return (await self.passages.compare(client))[self.index]


def read_passages(model: Path, text: Path) -> dict[int, Passages]:
    import torch
    from transformers import AutoTokenizer

    from scale_seq.models.rules import checkpoint
    from scale_seq.models.source import open_source
    from scale_seq.models.verify.weights import Weights

    tokenizer: Any = AutoTokenizer.from_pretrained(model, trust_remote_code=False)
    ids = tokenizer.encode(
        text.read_text(errors="replace"), add_special_tokens=False, verbose=False
    )
    if (share := len(ids) // len(LENGTHS)) < max(LENGTHS):
        needed = len(LENGTHS) * max(LENGTHS)
        raise UsageError(f"{text} has {len(ids)} tokens: give a text of {needed} or more")
    source = open_source(str(model))
    is_tied = source.config.tie_word_embeddings
    head = Weights(source).read(checkpoint.FIRST_TABLE if is_tied else checkpoint.HEAD).float()
    head = head.cuda() if torch.cuda.is_available() else head
    return {
        size: Passages(
            [
                ids[at : at + size]
                for at in range(half * share, (half + 1) * share - size + 1, size)
            ],
            head,
        )
        for half, size in enumerate(LENGTHS)
    }


def measure(plan: Plan) -> results.Run:
    if len(plan.servers) > 1 or plan.servers[0].url or not plan.model or not plan.text:
        raise UsageError("--kv-quality needs --model, and starts its own servers: give at most one")
    passages, given = read_passages(plan.model, plan.text), plan.servers[0]
    workloads: list[Workload] = [
        Quality(f"{name}-{size}", None, passages[size], index)
        for size in LENGTHS
        for index, name in enumerate(("kl", "same-top"))
    ]
    flags = (*_FLAGS, *given.own_flags, "--kv-cache-dtype")
    formats = [name for name in _FORMATS if not (name.startswith("fp8") and "cpu" in flags)]
    servers = [replace(given, name=name, flags=(*flags, name)) for name in formats]
    vocab_size = len(passages[LENGTHS[0]].head)
    return run_plan(replace(plan, servers=servers, workloads=workloads, vocab_size=vocab_size))


def report(run: results.Run) -> str:
    medians, names = results.medians(run), list(run["servers"][0]["workloads"])
    rows = [
        [kv, *(f"{medians[kv, name]:.4f}" if (kv, name) in medians else "" for name in names)]
        for kv in (server["name"] for server in run["servers"][1:])
    ]
    return tables.table(["KV", *names], rows) + "\n"

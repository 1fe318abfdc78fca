"""What speculation costs, beside plain decoding in the same run.

Dummy weights say nothing about how many tokens are accepted, so this times the step.
"""

import json
import statistics
import tempfile
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

from benchmarks import results, shapes
from benchmarks.client import Client, Reply
from benchmarks.errors import UsageError
from benchmarks.results import Run
from benchmarks.runner import Plan, run_plan
from benchmarks.specs import ServerSpec
from benchmarks.workloads import WORKLOADS, Decode, ServerTraits, decode_together, mean_gap

_DRAFT_CONFIGS: dict[str, dict[str, object]] = {
    "EAGLE3": {  # as `scale-seq draft` writes it
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        **shapes.QWEN3_8B.fields,
        "num_hidden_layers": 1,
        "draft_vocab_size": 32_000,
        "fc_norm": True,
        "norm_output": True,
        "sliding_window": 512,
        "layer_types": ["sliding_attention"],
    },
    "STANDALONE": {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        **shapes.SHAPES["0.6b"].fields,
    },
}
# Ratios to plain decoding, in the order of `_WORKLOADS`. The pool's is a least, the others a most.
_TARGETS = {
    "NGRAM": (0.93, 1.20, 1.20, 1.08),
    "EAGLE3": (0.90, 1.30, 1.30, 1.08),
    "STANDALONE": (0.80, 2.10, 2.00, 1.08),
}
_PLAIN, _ALWAYS = "plain", "-always"
IN_EVERY_STEP = {"SGLANG_SCALE_SEQ_SPECULATE": "always"}


@dataclass(frozen=True)
class OneStep(Decode):
    """The median gap between a request's chunks, however many tokens each brings."""

    unit = "ms a step"

    async def measure(self, client: Client, traits: ServerTraits) -> float:
        replies = [Reply() for _ in range(self.requests)]
        await decode_together(client, self.prompts(client), self.new_tokens, replies)
        last = max(replies, key=lambda reply: reply.first_token_at)
        return 1e3 * statistics.median(b - a for (a, _), (b, _) in pairwise(last.arrivals))


@dataclass(frozen=True)
class Unaccepted(Decode):
    """Sampled from a flat distribution, so that no draft is right. The mean counts every try."""

    async def measure(self, client: Client, traits: ServerTraits) -> float:
        client.temperature = 100.0
        replies = [Reply() for _ in range(self.requests)]
        await decode_together(client, self.prompts(client), self.new_tokens, replies)
        return 1e3 * mean_gap(replies[-1])  # the last to start has no prefill to wait for


_WORKLOADS = (
    WORKLOADS["pool"],
    OneStep("step-1", None, requests=1, prompt_tokens=512, new_tokens=128),
    OneStep("step-1-long", None, requests=1, prompt_tokens=4096, new_tokens=128),
    Unaccepted("unaccepted-32", None, requests=32, prompt_tokens=512, new_tokens=256),
)


def write_draft(algorithm: str, folder: Path) -> tuple[str, ...]:
    """Returns the flags that serve it."""
    if algorithm not in _DRAFT_CONFIGS:
        return "--speculative-algorithm", algorithm
    (draft := folder / algorithm).mkdir()
    (draft / "config.json").write_text(json.dumps(_DRAFT_CONFIGS[algorithm]))
    return "--speculative-algorithm", algorithm, "--speculative-draft-model-path", str(draft)


def list_servers(plain: ServerSpec, folder: Path) -> list[ServerSpec]:
    """Each draft twice: made to speculate in every step, and left to stand aside."""
    servers = [replace(plain, name=_PLAIN)]
    for algorithm in _TARGETS:
        flags, always = (*plain.flags, *write_draft(algorithm, folder)), plain.env | IN_EVERY_STEP
        servers.append(replace(plain, name=algorithm + _ALWAYS, flags=flags, env=always))
        servers.append(replace(plain, name=algorithm, flags=flags))
    return servers


def measure(plan: Plan) -> Run:
    """On the plan's one server, with and without each draft."""
    if len(plan.servers) > 1 or plan.servers[0].url:
        raise UsageError("--speculation starts its own servers: give at most one, and no URL")
    with tempfile.TemporaryDirectory(prefix="drafts-") as folder:
        servers = list_servers(plan.servers[0], Path(folder))
        profiled = [spec.name for spec in servers if plan.profiled and spec.name.endswith(_ALWAYS)]
        workloads = list(_WORKLOADS)
        return run_plan(replace(plan, servers=servers, workloads=workloads, profiled=profiled))


def report(run: Run) -> str:
    """A Markdown table of each draft's figure over the plain one."""
    medians = results.medians(run)
    rows = [["Draft", *(workload.name for workload in _WORKLOADS)], ["---"] * (len(_WORKLOADS) + 1)]
    for algorithm, targets in _TARGETS.items():
        rows.append([algorithm])
        for workload, target in zip(_WORKLOADS, targets, strict=True):
            name = algorithm + (_ALWAYS if isinstance(workload, OneStep) else "")
            ours, plain = (medians.get((server, workload.name)) for server in (name, _PLAIN))
            ratio = f"{ours / plain:.2f}" if ours and plain else "none"
            rows[-1].append(f"{ratio} (target {target:.2f})")
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)

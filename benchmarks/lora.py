"""What one adapter costs, beside what it costs stock Qwen3 in the same run.

Under `--load-format dummy` stock sglang reads no adapter from files, so it is sent as tensors.
"""

import base64
import pickle
from dataclasses import dataclass, replace
from typing import Any

from benchmarks import results, shapes
from benchmarks.client import Client
from benchmarks.errors import UsageError
from benchmarks.runner import Plan, run_plan
from benchmarks.specs import ServerSpec
from benchmarks.workloads import WORKLOADS, Decode

RANK = 16
_TARGETS = [module.partition(".")[2] for module in shapes.QWEN3_8B.projections]
SETTINGS = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": _TARGETS}
ROOM = ("--enable-lora", "--max-lora-rank", str(RANK), "--lora-target-modules", *_TARGETS)
# Only decode steps of these sizes are timed, and other graphs would be most of a start.
_FEW_GRAPHS = ("--cuda-graph-bs-decode", "1", "32", "--cuda-graph-backend-prefill", "disabled")
_NAME, _WITH_ROOM, _ADAPTED = "timed", "-lora", "-adapted"


def adapter_tensors(shape: shapes.Shape) -> dict[str, Any]:
    """All layers get the same values, which a pickle holds once."""
    import torch  # the rest of the benchmark does without

    tensors = {}
    for module, (in_size, out_size) in shape.projections.items():
        for factor, size in (("A", (RANK, in_size)), ("B", (out_size, RANK))):
            values = 0.01 * torch.randn(size, dtype=torch.bfloat16)
            for layer in range(shape.layers):
                name = f"base_model.model.model.layers.{layer}.{module}.lora_{factor}.weight"
                tensors[name] = values
    return tensors


async def use_adapter(client: Client) -> None:
    if _NAME not in await client.model_names():
        payload = base64.b64encode(pickle.dumps(adapter_tensors(shapes.QWEN3_8B))).decode()
        body = {"lora_name": _NAME, "config_dict": SETTINGS, "serialized_named_tensors": [payload]}
        await client.post("/load_lora_adapter_from_tensors", body)
    client.adapter = _NAME


@dataclass(frozen=True)
class Adapted(Decode):
    """Every request has the one adapter."""

    needed_flag = "--enable-lora"

    async def warm_up(self, client: Client) -> None:
        await use_adapter(client)
        await client.generate(client.random_ids(self.prompt_tokens), 3)  # kernels compile untimed
        await super().warm_up(client)


_PLAIN = [WORKLOADS["decode-1"], WORKLOADS["decode-32"]]
_WORKLOADS = [*_PLAIN, *(replace(Adapted(**vars(w)), name=w.name + _ADAPTED) for w in _PLAIN)]


def list_servers(plain: ServerSpec) -> list[ServerSpec]:
    """Each twice, for stock sglang slows the base model too once it has room for adapters."""
    flags = (*_FEW_GRAPHS, *plain.flags)
    return [
        replace(plain, name=name + suffix, streams=streams, flags=(*flags, *room))
        for name, streams in (("ours", plain.streams), ("stock", 1))
        for suffix, room in ((_WITH_ROOM, ROOM), ("", ()))
    ]


def measure(plan: Plan) -> results.Run:
    if len(plan.servers) > 1 or plan.servers[0].url:
        raise UsageError("--lora starts its own servers: give at most one, and no URL")
    servers = list_servers(plan.servers[0])
    return run_plan(replace(plan, servers=servers, workloads=_WORKLOADS, swept=[], profiled=[]))


def report(run: results.Run) -> str:
    """A Markdown table of milliseconds a token, and of each over that of a server without LoRA."""
    medians = results.medians(run)
    rows = [["Workload", "Server", "Without LoRA", "Base model", "One adapter"], ["---"] * 5]
    for workload in (each.name for each in _PLAIN):
        for name in ("ours", "stock"):
            plain = medians.get((name, workload))
            rows.append([workload, name, f"{plain:.2f}" if plain else "none"])
            for suffix in ("", _ADAPTED):
                found = medians.get((name + _WITH_ROOM, workload + suffix))
                ratio = f" ({found / plain:.2f}x)" if found and plain else ""
                rows[-1].append(f"{found:.2f}{ratio}" if found else "none")
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)

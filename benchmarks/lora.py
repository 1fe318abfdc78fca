"""What one adapter costs, beside what it costs stock Qwen3 in the same run.

Under `--load-format dummy` stock sglang reads no adapter from files, so it is sent as tensors.
"""

import base64
import pickle
from dataclasses import dataclass, replace

from benchmarks import results, shapes
from benchmarks.client import Client
from benchmarks.errors import UsageError
from benchmarks.runner import Plan, run_plan
from benchmarks.specs import ServerSpec
from benchmarks.workloads import WORKLOADS, Decode

RANK = 16
_HIDDEN, _MLP = shapes.HIDDEN_SIZE, shapes.MLP_SIZE
_QUERIES, _KEYS = shapes.QUERY_HEADS * shapes.HEAD_SIZE, shapes.KV_HEADS * shapes.HEAD_SIZE
_SIZES = {  # in and out
    "self_attn.q_proj": (_HIDDEN, _QUERIES),
    "self_attn.k_proj": (_HIDDEN, _KEYS),
    "self_attn.v_proj": (_HIDDEN, _KEYS),
    "self_attn.o_proj": (_QUERIES, _HIDDEN),
    "mlp.gate_proj": (_HIDDEN, _MLP),
    "mlp.up_proj": (_HIDDEN, _MLP),
    "mlp.down_proj": (_MLP, _HIDDEN),
}
_TARGETS = [module.partition(".")[2] for module in _SIZES]
ROOM = ("--enable-lora", "--max-lora-rank", str(RANK), "--lora-target-modules", *_TARGETS)
# Only decode steps of these sizes are timed, and other graphs would be most of a start.
_FEW_GRAPHS = ("--cuda-graph-bs-decode", "1", "32", "--cuda-graph-backend-prefill", "disabled")
_NAME, _WITH_ROOM, _ADAPTED = "timed", "-lora", "-adapted"


def _adapter() -> dict[str, object]:
    """The body of a load. All layers get the same values, which a pickle holds once."""
    import torch  # the rest of the benchmark does without

    tensors = {}
    for module, (in_size, out_size) in _SIZES.items():
        for factor, shape in (("A", (RANK, in_size)), ("B", (out_size, RANK))):
            values = 0.01 * torch.randn(shape, dtype=torch.bfloat16)
            for layer in range(shapes.LAYERS):
                name = f"base_model.model.model.layers.{layer}.{module}.lora_{factor}.weight"
                tensors[name] = values
    settings = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": _TARGETS}
    payload = base64.b64encode(pickle.dumps(tensors)).decode()
    return {"lora_name": _NAME, "config_dict": settings, "serialized_named_tensors": [payload]}


async def use_adapter(client: Client) -> None:
    if _NAME not in await client.model_names():
        await client.post("/load_lora_adapter_from_tensors", _adapter())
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

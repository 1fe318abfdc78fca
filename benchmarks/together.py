"""What features cost together, beside what they cost apart in the same run."""

import math
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks import lora, results, speculation
from benchmarks.client import Client
from benchmarks.errors import UsageError
from benchmarks.runner import Plan, run_plan
from benchmarks.specs import ServerSpec
from benchmarks.workloads import Prefill, ServerTraits, Workload
from scale_seq.serving.local import SHARING_A_CARD, sharing_a_card

_PLAIN = "plain"
# The pool is small enough for two replicas, and other graphs would be most of a start.
_SMALL = "--max-total-tokens 8192 --cuda-graph-bs-decode 1 8 --cuda-graph-backend-prefill disabled"
_TIMED_ALONE = ("eagle3", "lora", "fp8", "deterministic", "caches")
# The other parts should cost nothing, and so explain nothing.
_COMBINATIONS = (
    ("eagle3", "lora"),
    ("eagle3", "deterministic"),
    ("eagle3", "caches", "saver"),
    ("eagle3", "fp8", "saver"),
    ("eagle3", "lora", "saver", "replicas"),
)
_SERVERS = ((), *((name,) for name in _TIMED_ALONE), *_COMBINATIONS)


@dataclass(frozen=True)
class AsServed(Workload):
    """With an adapter, where the server has room for one."""

    timed: Workload

    async def warm_up(self, client: Client) -> None:
        if (await client.server_info()).get("enable_lora"):
            await lora.use_adapter(client)
        # Kernels compile untimed. There is no flush, which would wait for every page to be stored.
        await self.measure(client, ServerTraits())

    async def measure(self, client: Client, traits: ServerTraits) -> float:
        return await self.timed.measure(client, traits)


_BATCH = speculation.OneStep("step-8", None, requests=8, prompt_tokens=128, new_tokens=96)
_WORKLOADS: list[Workload] = [
    AsServed(each.name, None, each)
    for each in (
        speculation.OneStep("step-1", None, requests=1, prompt_tokens=512, new_tokens=48),
        _BATCH,
        Prefill("prefill-512", None, prompt_tokens=512, num_prompts=1),
    )
]


def stored_pages(folder: Path) -> tuple[tuple[str, ...], dict[str, str]]:
    """A server's flags and variables."""
    flags = "--enable-hierarchical-cache --hicache-ratio 1.1 --hicache-storage-backend file"
    return tuple(flags.split()), {
        "SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR": str(folder / "pages"),
        "SGLANG_HICACHE_FILE_BACKEND_MAX_SIZE": "16G",
    }


def list_servers(plain: ServerSpec, folder: Path) -> list[ServerSpec]:
    pages, storage = stored_pages(folder)
    parts = {
        "eagle3": (speculation.write_draft("EAGLE3", folder), speculation.IN_EVERY_STEP),
        "lora": (lora.ROOM, {}),
        "fp8": (("--quantization", "fp8"), {}),
        "deterministic": (("--enable-deterministic-inference",), {}),
        "caches": ((*pages, "--enable-mixed-chunk", "--enable-streaming-session"), storage),
        "saver": (("--enable-memory-saver",), {}),
        "replicas": (
            ("--dp-size", "2", "--mem-fraction-static", "0.95", *SHARING_A_CARD.split()),
            sharing_a_card(),
        ),
    }
    servers = []
    for names in _SERVERS:
        flags, env = (*_SMALL.split(), *plain.flags), plain.env
        for name in names:
            flags, env = (*flags, *parts[name][0]), env | parts[name][1]
        servers.append(replace(plain, name="+".join(names) or _PLAIN, flags=flags, env=env))
    return servers


def measure(plan: Plan) -> results.Run:
    if len(plan.servers) > 1 or plan.servers[0].url:
        raise UsageError("--together starts its own servers: give at most one, and no URL")
    with tempfile.TemporaryDirectory(prefix="together-") as folder:
        servers = list_servers(plan.servers[0], Path(folder))
        return run_plan(replace(plan, servers=servers, workloads=_WORKLOADS, swept=[], profiled=[]))


def report(run: results.Run) -> str:
    """Milliseconds, over the slowest part's, and over what the parts' own costs multiply to."""
    medians = results.medians(run)

    def cell(names: tuple[str, ...], workload: str) -> str:
        if "replicas" in names and workload == _BATCH.name:
            return "the replicas share a card"
        parts = [name for name in names if name in _TIMED_ALONE]
        keys = [(name, workload) for name in ("+".join(names) or _PLAIN, _PLAIN, *parts)]
        if not all(key in medians for key in keys):
            return "none"
        found, plain, *apart = (medians[key] for key in keys)
        if len(names) < 2:
            return f"{found:.2f}"
        product = plain * math.prod(max(each / plain, 1) for each in apart)
        return f"{found:.2f} ({found / max(apart):.2f}x, {found / product:.2f}x)"

    rows = [["Server", *(each.name for each in _WORKLOADS)], ["---"] * (len(_WORKLOADS) + 1)]
    for names in _SERVERS:
        rows.append([" + ".join(names) or _PLAIN, *(cell(names, w.name) for w in _WORKLOADS)])
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    return f"{table}\nms (over the slowest part, over the product of the parts' costs)\n"

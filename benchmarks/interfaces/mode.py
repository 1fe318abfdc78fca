"""Starts the servers that the chosen cases need, and writes their table."""

import json
import sys
import tempfile
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

from benchmarks import lora, results, tables, together
from benchmarks.comparison import format_number
from benchmarks.errors import UsageError
from benchmarks.interfaces.cases import ENGINE, INTERFACES, SIZES, Case
from benchmarks.interfaces.features import FEATURES, NUM_ADAPTERS
from benchmarks.runner import Plan, run_plan
from benchmarks.shapes import Shape
from benchmarks.specs import ServerSpec

_OURS, _STOCK = "ours", "stock"
_PARSERS = ("--tool-call-parser", "qwen", "--reasoning-parser", "qwen3")
_ENGINE_PROGRAM = (sys.executable, "-m", "benchmarks.interfaces.engine")
# Beside dummy weights, stock sglang reads no adapter's files. It stores so many pages too slowly.
_NOT_ON_STOCK = ("adapters/", "stored-pages/large/")


def measure(plan: Plan) -> results.Run:
    from transformers import AutoTokenizer

    if len(plan.servers) > 1 or plan.servers[0].url:
        raise UsageError("--interfaces starts its own servers: give at most one, and no URL")
    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(str(plan.tokenizer), trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UsageError(f"--interfaces finds no tokenizer in {plan.tokenizer}: {error}") from error
    if not tokenizer.chat_template:
        raise UsageError(f"{plan.tokenizer} has no chat template: name a chat model's tokenizer")
    shape = replace(plan.shape, vocab_size=len(tokenizer))
    with tempfile.TemporaryDirectory(prefix="interfaces-") as name:
        tokenizer.save_pretrained(folder := Path(name))
        servers = _list_servers(plan, shape, folder)
        return run_plan(
            replace(plan, servers=servers, shape=shape, warms_up=False, swept=[], profiled=[])
        )


def _list_servers(plan: Plan, shape: Shape, folder: Path) -> list[ServerSpec]:
    given, groups = plan.servers[0], dict[tuple[str, bool], list[str]]()
    usual = [flag for flag in given.flags if flag != "--skip-tokenizer-init"]
    usual += ["--tokenizer-path", str(folder), *_PARSERS]
    for case in plan.workloads:
        assert isinstance(case, Case)
        if not (case.feature.server == "pages" and "cpu" in usual):
            groups.setdefault((case.feature.server, case.is_engine), []).append(case.name)
    servers = []
    for (kind, is_engine), names in groups.items():
        flags, env = _setup(kind, shape, folder)
        spec = replace(given, flags=(*usual, *flags), env=given.env | env, only=frozenset(names))
        if is_engine:
            spec, kind = replace(spec, program=_ENGINE_PROGRAM), f"{kind}-{ENGINE}"
        servers.append(replace(spec, name=f"{_OURS}-{kind}"))
        if on_stock := frozenset(name for name in names if not name.startswith(_NOT_ON_STOCK)):
            servers.append(replace(spec, name=f"{_STOCK}-{kind}", streams=1, only=on_stock))
    return servers


def _setup(kind: str, shape: Shape, folder: Path) -> tuple[tuple[str, ...], dict[str, str]]:
    """A kind of server's flags and variables."""
    if kind == "pages":
        return together.stored_pages(folder)
    if kind == "adapters":
        from safetensors.torch import save_file

        (adapter := folder / "adapter").mkdir(exist_ok=True)
        (adapter / "adapter_config.json").write_text(json.dumps(lora.SETTINGS))
        tensors = {name: each.clone() for name, each in lora.adapter_tensors(shape).items()}
        save_file(tensors, adapter / "adapter_model.safetensors")
        return ("--lora-paths", *(f"{index}={adapter}" for index in range(NUM_ADAPTERS))), {}
    flags = {"states": ("--enable-return-hidden-states",), "embeddings": ("--is-embedding",)}
    return flags.get(kind, ()), {}


def report(run: results.Run) -> str:
    medians = {
        (server.partition("-")[0], name): ms for (server, name), ms in results.medians(run).items()
    }

    def cell(feature: str, size: str, interface: str) -> str:
        name = f"{feature}/{size}/{interface}"
        if not (ms := medians.get((_OURS, name))):
            return ""
        plain = "prefill" if FEATURES[feature].is_prefill else "plain"
        others = medians.get((_OURS, f"{plain}/{size}/{interface}")), medians.get((_STOCK, name))
        ratios = ", ".join(f"{ms / other:.2f}x" if other else "none" for other in others)
        return f"{format_number(ms)} ({ratios})"

    rows = [
        [feature, size, *(cell(feature, size, interface) for interface in INTERFACES)]
        for size, feature in product(SIZES, FEATURES)
    ]
    table = tables.table(["Feature", "Size", *INTERFACES], (row for row in rows if any(row[2:])))
    return f"{table}\n\nms (over the plain request or prefill, over stock Qwen3)\n"

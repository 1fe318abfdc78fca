"""Boils a torch profiler trace down to GPU time by kernel, and the gaps between kernels."""

import gzip
import json
from collections import defaultdict
from pathlib import Path
from typing import Any, TypedDict

from benchmarks.errors import StepFailed

# A longer gap is the client pausing between prompts, not a cost of the step.
PAUSE_SECONDS = 0.1

_GPU_CATEGORIES = ("kernel", "gpu_memcpy", "gpu_memset")
_NAME_LENGTH = 200
_GAPS_KEPT = 10


class Cost(TypedDict):
    name: str
    ms: float
    count: float


class Profile(TypedDict):
    """All but `steps` is per step. Kernels on different CUDA streams may sum to over `busy_ms`."""

    steps: int
    busy_ms: float
    idle_ms: float
    kernels: list[Cost]
    gaps: list[Cost]  # by the kernels on either side


def read_events(trace: Path) -> list[dict[str, Any]]:
    try:
        return list(json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"])
    except (OSError, EOFError, ValueError, KeyError) as error:
        raise StepFailed(f"cannot read the server's trace: {error!r}") from error


def summarise(events: list[dict[str, Any]], steps: int) -> Profile:
    on_gpu = [event for event in events if event.get("cat") in _GPU_CATEGORIES and "dur" in event]
    if not on_gpu:
        raise StepFailed("the trace holds no GPU activity: profile a server that runs on a GPU")
    on_gpu.sort(key=lambda event: event["ts"])

    kernel_us: dict[str, list[float]] = defaultdict(list)
    gap_us: dict[str, list[float]] = defaultdict(list)
    busy_us, busy_until, previous = 0.0, on_gpu[0]["ts"], ""
    for event in on_gpu:
        name = event["name"].removeprefix("void ")[:_NAME_LENGTH]
        start, end = event["ts"], event["ts"] + event["dur"]
        kernel_us[name].append(event["dur"])
        if 0 < start - busy_until < PAUSE_SECONDS * 1e6:
            gap_us[f"{previous[:50]} → {name[:50]}"].append(start - busy_until)
        if end > busy_until:
            busy_us += end - max(start, busy_until)
            busy_until, previous = end, name

    return {
        "steps": steps,
        "busy_ms": round(busy_us / 1e3 / steps, 4),
        "idle_ms": round(sum(map(sum, gap_us.values())) / 1e3 / steps, 4),
        "kernels": _per_step(kernel_us, steps),
        "gaps": _per_step(gap_us, steps)[:_GAPS_KEPT],
    }


def _per_step(microseconds: dict[str, list[float]], steps: int) -> list[Cost]:
    costs = [
        Cost(name=name, ms=round(sum(spans) / 1e3 / steps, 4), count=round(len(spans) / steps, 2))
        for name, spans in microseconds.items()
    ]
    return sorted(costs, key=lambda cost: -cost["ms"])

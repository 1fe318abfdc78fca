"""The JSON file of a run."""

import json
import statistics
from pathlib import Path
from typing import Any, Literal, TypedDict, cast

from benchmarks.errors import UsageError
from benchmarks.shapes import QWEN3_8B

FORMAT = 1

Status = Literal["ok", "crashed", "timed out", "failed", "did not start", "unfinished"]


class Outcome(TypedDict):
    """One step on one server. A step that went wrong keeps what it had gathered by then.

    `values` holds a workload's repeats, a sweep's points, or one profile.
    """

    status: Status
    error: str | None
    values: list[Any]


class ServerResult(TypedDict):
    name: str
    streams: int
    is_baseline: bool
    flags: list[str]
    settings: dict[str, Any]  # what the server says it resolved its flags to
    start_seconds: float | None
    workloads: dict[str, Outcome]
    profiles: dict[str, Outcome]
    sweep: Outcome | None


class Run(TypedDict):
    format: int
    started: str
    shape: str
    card: dict[str, str]
    versions: dict[str, str]
    servers: list[ServerResult]


def new_outcome() -> Outcome:
    return {"status": "unfinished", "error": None, "values": []}


def medians(run: Run) -> dict[tuple[str, str], float]:
    """By the names of the server and the workload, of those that went well."""
    return {
        (server["name"], name): statistics.median(outcome["values"])
        for server in run["servers"]
        for name, outcome in server["workloads"].items()
        if outcome["status"] == "ok"
    }


def save(run: Run, path: Path) -> None:
    """Replace the file in one step, so that a kill never leaves half of it."""
    partial = path.with_name(path.name + ".partial")
    partial.write_text(json.dumps(run, indent=1) + "\n")
    partial.replace(path)


def load(path: Path) -> Run:
    way_out = "Give a JSON file that `python -m benchmarks run` wrote."
    try:
        run = json.loads(path.read_text())
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {path}: {error}. {way_out}") from error
    if not isinstance(run, dict) or run.get("format") != FORMAT:
        raise UsageError(f"{path} holds no benchmark results of format {FORMAT}. {way_out}")
    return cast(Run, {"shape": QWEN3_8B.name} | run)

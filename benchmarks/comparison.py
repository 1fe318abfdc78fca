"""The figures that a report shows: medians, spreads, shares of the floor and speed-ups."""

import statistics
from dataclasses import dataclass

from benchmarks.floors import CARDS
from benchmarks.quantised import PRESETS
from benchmarks.results import Run, ServerResult
from benchmarks.shapes import QWEN3_8B, SHAPES, Shape
from benchmarks.workloads import TARGET_STREAMS, WORKLOADS, Workload


@dataclass(frozen=True)
class Entry:
    """One server of one run."""

    label: str
    run: Run
    server: ServerResult

    @property
    def card_name(self) -> str | None:
        return self.run["card"].get("name")

    @property
    def shape(self) -> Shape:
        return SHAPES[self.run["shape"]]

    @property
    def is_bf16(self) -> bool:
        settings = self.server["settings"]
        unquantized = ("auto", "bf16", "bfloat16", None)
        keys = ("dtype", "quantization", "kv_cache_dtype")
        return all(settings.get(key) in unquantized for key in keys)

    def workloads(self) -> list[Workload]:
        return [item for item in WORKLOADS.values() if item.name in self.server["workloads"]]

    def repeats(self, workload: Workload) -> list[float]:
        """The values of a workload that ran to its end, else none."""
        outcome = self.server["workloads"].get(workload.name)
        return outcome["values"] if outcome and outcome["status"] == "ok" else []

    def median(self, workload: Workload) -> float | None:
        repeats = self.repeats(workload)
        return statistics.median(repeats) if repeats else None

    def share_of_floor(self, workload: Workload) -> float | None:
        card, median = CARDS.get(self.card_name or ""), self.median(workload)
        if not card or not median or not self.is_bf16:
            return None
        floor = workload.floor(card, self.shape, self.server["streams"])
        return floor and floor / median

    def speed_up(self, workload: Workload, baseline: "Entry | None") -> float | None:
        ours, theirs = self.median(workload), baseline and baseline.median(workload)
        if not ours or not theirs:
            return None
        return ours / theirs if workload.higher_is_better else theirs / ours

    def target(self, workload: Workload) -> float | None:
        if self.server["streams"] != TARGET_STREAMS or self.shape != QWEN3_8B:
            return None
        if self.is_bf16:
            return workload.target
        preset = PRESETS.get(self.server["name"])
        return preset.targets.get(workload.name) if preset else None


def list_entries(runs: list[Run]) -> list[Entry]:
    """Every server of every run. A name that comes again gets a number."""
    entries, seen = [], []
    for run in runs:
        size = "" if run["shape"] == QWEN3_8B.name else f", {run['shape']}"
        for server in run["servers"]:
            label = f"{server['name']}, n={server['streams']}{size}"
            seen.append(label)
            if seen.count(label) > 1:
                label += f" ({seen.count(label)})"
            entries.append(Entry(label, run, server))
    return entries


def find_baseline(entry: Entry, entries: list[Entry]) -> Entry | None:
    """The baseline with the same shape, streams and card: of the same run, or else the last."""
    if entry.server["is_baseline"]:
        return None
    candidates = [
        other
        for other in entries
        if other.server["is_baseline"]
        and other.server["streams"] == entry.server["streams"]
        and (other.shape, other.card_name) == (entry.shape, entry.card_name)
    ]
    preferred = [other for other in candidates if other.run is entry.run] or candidates
    return preferred[-1] if preferred else None


def format_number(value: float) -> str:
    """Three significant digits at least, and never an exponent."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.2f}" if value >= 1 else f"{value:.3f}"

"""The charts: a panel of bars for each workload, and throughput against latency."""

import math
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks import sweep
from benchmarks.comparison import Entry, find_baseline, format_number
from benchmarks.workloads import WORKLOADS, Workload

_COLUMNS = 3
_DPI = 130


def draw_workloads(entries: list[Entry], path: Path) -> None:
    shown = [item for item in WORKLOADS.values() if any(item in e.workloads() for e in entries)]
    columns = min(_COLUMNS, len(shown))
    rows = math.ceil(len(shown) / columns)
    size = (1.5 + 3.5 * columns, 0.5 + rows * (0.7 + 0.3 * len(entries)))
    figure = Figure(figsize=size, layout="constrained")
    figure.suptitle(_title(entries))
    for index, workload in enumerate(shown):
        axes = figure.add_subplot(rows, columns, index + 1)
        _draw_bars(axes, workload, entries)
        labels = [entry.label if index % columns == 0 else "" for entry in entries]
        axes.set_yticks(range(len(entries)), labels)
    figure.savefig(path, dpi=_DPI)


def draw_sweeps(entries: list[Entry], path: Path) -> bool:
    """Returns whether there was a sweep to draw."""
    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.add_subplot()
    for entry in entries:
        points = entry.server["sweep"]["values"] if entry.server["sweep"] else []
        places = [(p["median_latency_ms"] / 1e3, p["output_tokens_per_second"]) for p in points]
        if places:
            color = _color(entry, entries)
            axes.plot(*zip(*places, strict=True), marker="o", label=entry.label, color=color)
        for point, place in zip(points, places, strict=True):
            label = str(point["concurrency"])
            axes.annotate(label, place, xytext=(5, -11), textcoords="offset points", fontsize=8)
    if not axes.lines:
        return False
    lengths = f"{sweep.PROMPT_TOKENS} tokens in, {sweep.NEW_TOKENS} out"
    axes.set_title(f"{_title(entries)}\n{lengths}; each point is marked with its concurrency")
    axes.set(xlabel="Median latency of a request, s", ylabel="Output tokens a second")
    axes.set_xlim(left=0)
    axes.set_ylim(bottom=0)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=_DPI)
    return True


def _draw_bars(axes: Axes, workload: Workload, entries: list[Entry]) -> None:
    medians = [entry.median(workload) or 0.0 for entry in entries]
    colors = [_color(entry, entries) for entry in entries]
    bars = axes.barh(range(len(entries)), medians, color=colors)
    axes.bar_label(bars, [_bar_label(e, workload, entries) for e in entries], padding=3, fontsize=9)
    direction = "more" if workload.higher_is_better else "less"
    axes.set_title(f"{workload.name}: {workload.unit}, {direction} is better", size=10, loc="left")
    axes.set(xlim=(0, 1.55 * max(medians) or 1), xticks=[])
    axes.invert_yaxis()
    axes.tick_params(left=False)
    for side in ("top", "right", "bottom"):
        axes.spines[side].set_visible(False)


def _bar_label(entry: Entry, workload: Workload, entries: list[Entry]) -> str:
    median = entry.median(workload)
    if median is None:
        outcome = entry.server["workloads"].get(workload.name)
        return outcome["status"] if outcome else "not run"
    speed_up = entry.speed_up(workload, find_baseline(entry, entries))
    return format_number(median) + (f" ({speed_up:.2f}×)" if speed_up else "")


def _color(entry: Entry, entries: list[Entry]) -> str:
    others = [other.label for other in entries if not other.server["is_baseline"]]
    return "0.6" if entry.server["is_baseline"] else f"C{others.index(entry.label)}"


def _title(entries: list[Entry]) -> str:
    return ", ".join(sorted({entry.card_name or "No GPU" for entry in entries}))

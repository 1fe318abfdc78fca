"""The Markdown report."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from benchmarks import sweep
from benchmarks.comparison import Entry, find_baseline, format_number
from benchmarks.results import Outcome
from benchmarks.traces import Cost, Profile
from benchmarks.workloads import WORKLOADS, Workload

_KERNELS_SHOWN = 14
_GAPS_SHOWN = 4
_NAME_LENGTH = 110


def report(entries: list[Entry], with_profiles: bool = True) -> str:
    blocks = ["# Benchmark results", _overview(entries)]
    for entry in entries:
        blocks += [f"## {entry.label}", _conditions(entry)]
        blocks += _workloads(entry, find_baseline(entry, entries))
        if entry.server["sweep"]:
            blocks += _sweep(entry.server["sweep"])
        if with_profiles:
            for name, outcome in entry.server["profiles"].items():
                blocks += [f"### Profile of {name}", *_problem(outcome)]
                blocks += [block for profile in outcome["values"] for block in _profile(profile)]
    return "\n\n".join(blocks) + "\n"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    cells = ([cell.replace("|", "\\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def _figure(entry: Entry, workload: Workload) -> str:
    median = entry.median(workload)
    if median is not None:
        return format_number(median)
    outcome = entry.server["workloads"].get(workload.name)
    return outcome["status"] if outcome else ""


def _overview(entries: list[Entry]) -> str:
    rows = [
        [workload.name, workload.unit, *(_figure(entry, workload) for entry in entries)]
        for workload in WORKLOADS.values()
        if any(workload in entry.workloads() for entry in entries)
    ]
    return table(["Workload", "Unit", *(entry.label for entry in entries)], rows)


def _conditions(entry: Entry) -> str:
    settings = dict(entry.server["settings"])
    versions = {"sglang": settings.pop("version", "unknown"), **entry.run["versions"]}
    flags = " ".join(entry.server["flags"])
    facts = {
        "Run": entry.run["started"],
        "Card": ", ".join(f"{key} {value}" for key, value in entry.run["card"].items()) or "none",
        "Versions": ", ".join(f"{name} {version}" for name, version in versions.items()),
        "Flags": f"`{flags}`" if flags else "those of a server that was already running",
        "Resolved": ", ".join(f"{key} {value}" for key, value in settings.items() if value),
    }
    return "\n".join(f"- {name}: {fact}" for name, fact in facts.items() if fact)


def _workloads(entry: Entry, baseline: Entry | None) -> list[str]:
    header = ["Workload", "Unit", "Median", "Range", "Repeats", "Share of floor"]
    if baseline:
        header += ["Baseline", "Speed-up", "Target"]
    rows = []
    problems: dict[str, list[str]] = defaultdict(list)
    for workload in entry.workloads():
        repeats, share = entry.repeats(workload), entry.share_of_floor(workload)
        row = [workload.name, workload.unit, _figure(entry, workload), _range(repeats)]
        row += [str(len(repeats)), f"{share:.0%}" if share else ""]
        rows.append(row + (_against(entry, baseline, workload) if baseline else []))
        for problem in _problem(entry.server["workloads"][workload.name]):
            problems[problem].append(workload.name)
    notes = [f"{', '.join(names)}: {problem}" for problem, names in problems.items()]
    if baseline and baseline.run is not entry.run:
        notes.append(f"The baseline is from another run, of {baseline.run['started']}.")
    return [table(header, rows), *notes]


def _range(repeats: list[float]) -> str:
    if len(repeats) < 2:
        return ""
    return f"{format_number(min(repeats))} to {format_number(max(repeats))}"


def _against(entry: Entry, baseline: Entry, workload: Workload) -> list[str]:
    speed_up, target = entry.speed_up(workload, baseline), entry.target(workload)
    verdict = f"{target:g}×" if target else ""
    if target and speed_up:
        verdict += ", met" if speed_up >= target else ", missed"
    return [_figure(baseline, workload), f"{speed_up:.2f}×" if speed_up else "", verdict]


def _problem(outcome: Outcome) -> list[str]:
    if outcome["status"] == "ok":
        return []
    cause = f" (`{outcome['error']}`)" if outcome["error"] else ""
    return [f"{outcome['status']}{cause}"]


def _sweep(outcome: Outcome) -> list[str]:
    keys = ("output_tokens_per_second", "median_latency_ms", "p99_latency_ms")
    rows = [
        [str(point["concurrency"]), *(format_number(point[key]) for key in keys)]
        for point in outcome["values"]
    ]
    return [
        f"### bench_serving, {sweep.PROMPT_TOKENS} tokens in and {sweep.NEW_TOKENS} out",
        table(["Concurrency", "Output tokens a second", "Median latency, ms", "p99, ms"], rows),
        *_problem(outcome),
    ]


def _profile(profile: Profile) -> list[str]:
    step_ms = profile["busy_ms"] + profile["idle_ms"]

    def row(name: str, costs: list[Cost]) -> list[str]:
        ms, count = sum(cost["ms"] for cost in costs), sum(cost["count"] for cost in costs)
        return [name, f"{ms:.3f}", f"{ms / step_ms:.1%}", f"{count:g}"]

    def rows(costs: list[Cost]) -> list[list[str]]:
        return [row(f"`{cost['name'][:_NAME_LENGTH]}`", [cost]) for cost in costs]

    kernels, rest = rows(profile["kernels"][:_KERNELS_SHOWN]), profile["kernels"][_KERNELS_SHOWN:]
    if rest:
        kernels.append(row(f"{len(rest)} others", rest))
    columns = ["ms a step", "Share", "Times a step"]
    return [
        f"Over {profile['steps']} steps, the GPU is busy for {profile['busy_ms']:.3f} ms a step "
        f"and idle for {profile['idle_ms']:.3f} ms.",
        table(["Kernel", *columns], kernels),
        table(["Idle between", *columns], rows(profile["gaps"][:_GAPS_SHOWN])),
    ]

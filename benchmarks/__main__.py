"""The command line: `run` measures, and `render` turns results into tables and charts."""

import fnmatch
import re
import signal
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from benchmarks import (
    commands,
    drafts,
    interfaces,
    kv_quality,
    lora,
    results,
    shapes,
    speculation,
    tables,
    together,
)
from benchmarks.comparison import list_entries
from benchmarks.errors import UsageError
from benchmarks.profiling import PROFILED
from benchmarks.runner import Plan, run_plan
from benchmarks.specs import BASELINE_NAME, parse_servers
from benchmarks.workloads import TARGET_STREAMS, WORKLOADS, Workload

app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None)

_SERVER_HELP = (
    "NAME[@STREAMS][=HOW]; repeat it for more servers. HOW is the URL of a running server, or "
    "'[VAR=value ...] [PROGRAM] [--flag ...]', where PROGRAM defaults to this Python's sglang. "
    "One stream is stock Qwen3. Without HOW, fp8, fp8-block and w4a16 have quantised weights "
    "and FP8 KV; int4 has 4-bit KV, and fp8-int4 FP8 weights too. Default: ours."
)
_WORKLOADS_HELP = (
    f"Names or patterns, with commas between: {', '.join(WORKLOADS)}. Those of --interfaces are "
    "FEATURE/SIZE/INTERFACE, as in 'grammar/large/*'."
)
_BASELINE_HELP = (
    "The command that launches the published patch, or its URL. It runs last, with its published "
    f"flags. Short for --server '{BASELINE_NAME}=...'."
)


@app.command()
def run(
    server: Annotated[list[str] | None, typer.Option(help=_SERVER_HELP)] = None,
    baseline: Annotated[str | None, typer.Option(help=_BASELINE_HELP)] = None,
    streams: Annotated[int, typer.Option(min=1, help="n, the rows a token.")] = TARGET_STREAMS,
    shape: Annotated[
        str, typer.Option(help=f"Of a Qwen3: {', '.join(shapes.SHAPES)}.")
    ] = shapes.QWEN3_8B.name,
    workloads: Annotated[str, typer.Option(help=_WORKLOADS_HELP)] = "*",
    repeats: Annotated[int, typer.Option(min=1, help="The most repeats of a workload.")] = 3,
    repeat_seconds: Annotated[
        float, typer.Option(min=0, help="Stop repeating before a workload has taken this long.")
    ] = 13.0,
    sweep: Annotated[
        list[str] | None, typer.Option(help="Also run bench_serving on the server of this name.")
    ] = None,
    profile: Annotated[
        list[str] | None, typer.Option(help="Also profile the chosen workloads on this server.")
    ] = None,
    out: Annotated[
        Path, typer.Option(help="The JSON file. The log, table and charts go beside it.")
    ] = Path("bench-results/results.json"),
    write_report: Annotated[
        bool, typer.Option("--render/--no-render", help="Write the table and the charts.")
    ] = True,
    start_timeout: Annotated[float, typer.Option(min=0, help="Seconds for a start.")] = 400.0,
    step_timeout: Annotated[float, typer.Option(min=0, help="Seconds for a workload.")] = 120.0,
    vocab_size: Annotated[
        int, typer.Option(min=1, help="Prompts use ids below this.")
    ] = shapes.VOCAB_SIZE,
    with_drafts: Annotated[
        bool, typer.Option("--speculation", help="Instead, time each draft against plain decoding.")
    ] = False,
    with_adapter: Annotated[
        bool, typer.Option("--lora", help="Instead, time one adapter, here and on stock Qwen3.")
    ] = False,
    in_combination: Annotated[
        bool, typer.Option("--together", help="Instead, time features together and apart.")
    ] = False,
    draft: Annotated[
        Path | None, typer.Option(exists=True, help="Instead, measure this draft of --model.")
    ] = None,
    text: Annotated[
        Path | None,
        typer.Option(
            "--kv-quality",
            exists=True,
            dir_okay=False,
            help="Instead, compare the KV formats of --model on this text.",
        ),
    ] = None,
    tokenizer: Annotated[
        str | None,
        typer.Option(
            "--interfaces",
            metavar="TOKENIZER",
            help="Instead, time each feature through each interface, with this folder's or Hub "
            "model's tokenizer and chat template.",
        ),
    ] = None,
    with_commands: Annotated[
        bool, typer.Option("--commands", help="Instead, time scale-seq's commands on --model.")
    ] = False,
    model: Annotated[
        Path | None, typer.Option(exists=True, help="A real one, where a mode needs it.")
    ] = None,
) -> None:
    """Start each server in turn on a shape with dummy weights, and measure it.

    Exits with 1 if a server does not start, or if a step fails on any server but the baseline.
    """
    texts = [*(server or ["ours"]), *([f"{BASELINE_NAME}={baseline}"] if baseline else [])]
    if shape not in shapes.SHAPES:
        raise UsageError(f"there is no shape {shape!r}: choose from {', '.join(shapes.SHAPES)}")
    plan = Plan(
        servers=parse_servers(texts, streams),
        workloads=_choose_workloads(workloads, interfaces.WORKLOADS if tokenizer else WORKLOADS),
        output=out,
        repeats=repeats,
        repeat_seconds=repeat_seconds,
        start_timeout=start_timeout,
        step_timeout=step_timeout,
        vocab_size=vocab_size,
        swept=sweep or [],
        profiled=profile or [],
        shape=shapes.SHAPES[shape],
        tokenizer=tokenizer,
        model=model if draft or text or with_commands else None,
        draft=draft,
        text=text,
    )
    _check(plan)
    modes = {
        "--speculation": with_drafts and speculation,
        "--lora": with_adapter and lora,
        "--together": in_combination and together,
        "--draft": draft and drafts,
        "--kv-quality": text and kv_quality,
        "--interfaces": tokenizer and interfaces,
        "--commands": with_commands and commands,
    }
    if len(chosen := {flag: mode for flag, mode in modes.items() if mode}) > 1:
        raise UsageError(f"give only one of {' and '.join(chosen)}")
    special: Any = next(iter(chosen.values()), None)
    if special not in (None, interfaces) and plan.shape != shapes.QWEN3_8B:
        raise UsageError("--shape goes only with --interfaces or the usual workloads: remove it")
    _make_folder_for(out)
    # Unwind on a time limit's SIGTERM, so that the server is killed and the results are saved.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    if special:
        measured = special.measure(plan)
        print("\n" + special.report(measured))
    else:
        measured = run_plan(plan)
        print("\n" + tables.report(list_entries([measured]), with_profiles=False))
    print(f"Wrote {out} and {plan.log}")
    if write_report and not special:
        render([out], out.with_suffix(".md"))
    if any(map(_went_wrong, measured["servers"])):
        raise typer.Exit(1)


@app.command()
def render(
    files: Annotated[list[Path], typer.Argument(help="JSON files that `run` wrote.")],
    out: Annotated[Path, typer.Option(help="The Markdown file. The charts go beside it.")] = Path(
        "bench-results/results.md"
    ),
) -> None:
    """Write one table and one set of charts from the results of one or more runs."""
    from benchmarks import charts  # matplotlib takes a second to import

    if out.suffix != ".md":
        raise UsageError(f"--out must name a .md file, not {out}")
    entries = list_entries([results.load(file) for file in files])
    _make_folder_for(out)
    out.write_text(tables.report(entries))
    chart, sweep_chart = out.with_suffix(".png"), out.with_name(f"{out.stem}-sweep.png")
    charts.draw_workloads(entries, chart)
    written = [out, chart, *([sweep_chart] if charts.draw_sweeps(entries, sweep_chart) else [])]
    print("Wrote", ", ".join(map(str, written)))


def _choose_workloads(text: str, known: Mapping[str, Workload]) -> list[Workload]:
    chosen = set()
    for pattern in map(str.strip, text.split(",")):
        if not (names := fnmatch.filter(known, pattern)):
            choices = ", ".join(dict.fromkeys(re.sub("/.*", "/*", name) for name in known))
            raise UsageError(f"there is no workload {pattern!r}: choose from {choices}")
        chosen.update(names)
    return [workload for name, workload in known.items() if name in chosen]


def _check(plan: Plan) -> None:
    names = [spec.name for spec in plan.servers]
    for name in (*plan.swept, *plan.profiled):
        if name not in names:
            raise UsageError(f"no server is called {name!r}: choose from {', '.join(names)}")
    if plan.profiled and not any(workload.name in PROFILED for workload in plan.workloads):
        raise UsageError(f"--profile needs one of these in --workloads: {', '.join(PROFILED)}")
    if plan.output.suffix != ".json":
        raise UsageError(f"--out must name a .json file, not {plan.output}")


def _make_folder_for(file: Path) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(
            f"cannot write to {file.parent}: {error}. Choose another --out."
        ) from error


def _went_wrong(server: results.ServerResult) -> bool:
    outcomes = [*server["workloads"].values(), *server["profiles"].values(), server["sweep"]]
    statuses = {outcome["status"] for outcome in outcomes if outcome}
    return "did not start" in statuses if server["is_baseline"] else statuses != {"ok"}


if __name__ == "__main__":
    try:
        app(prog_name="python -m benchmarks")
    except UsageError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)

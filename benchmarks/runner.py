"""Takes each server through its steps, one server at a time, and saves after every step."""

import asyncio
import statistics
import tempfile
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import environment, results
from benchmarks.client import Client, connect
from benchmarks.errors import ServerCrashed, StepFailed
from benchmarks.profiling import PROFILED, profile
from benchmarks.results import Outcome, Run, ServerResult, new_outcome
from benchmarks.server import ServerProcess
from benchmarks.shapes import QWEN3_8B, Shape
from benchmarks.specs import ServerSpec
from benchmarks.sweep import sweep
from benchmarks.workloads import Burst, Workload, warm_up_server

_SETTINGS = (
    "version",
    "attention_backend",
    "page_size",
    "chunked_prefill_size",
    "max_prefill_tokens",
    "dtype",
    "quantization",
    "kv_cache_dtype",
)
_READY_POLL_SECONDS = 0.05

# Does a step's work, and appends what it finds to the list.
Action = Callable[[Client, list[Any]], Awaitable[None]]


@dataclass(frozen=True)
class Plan:
    servers: list[ServerSpec]
    workloads: list[Workload]
    output: Path
    repeats: int
    repeat_seconds: float
    start_timeout: float
    step_timeout: float
    vocab_size: int
    swept: list[str]
    profiled: list[str]
    shape: Shape = QWEN3_8B
    model: Path | None = None  # in place of the shape
    draft: Path | None = None
    text: Path | None = None
    tokenizer: str | None = None
    warms_up: bool = True  # each server, through /generate

    @property
    def log(self) -> Path:
        return self.output.with_suffix(".log")


@dataclass(frozen=True)
class Step:
    label: str
    outcome: Outcome
    action: Action


def run_plan(plan: Plan) -> Run:
    run: Run = {
        "format": results.FORMAT,
        "started": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "shape": plan.shape.name,
        "card": environment.describe_card(),
        "versions": environment.describe_versions(),
        "servers": [],
    }
    plan.log.write_text("")
    for spec in plan.servers:
        with tempfile.TemporaryDirectory(prefix="shape-") as folder:
            bench = ServerBench(
                plan, spec, plan.model or plan.shape.write(Path(folder), spec.streams)
            )
            run["servers"].append(bench.result)
            bench.run(save=partial(results.save, run, plan.output))
    return run


class ServerBench:
    """One server's steps. A server that crashes or hangs is started again if steps remain."""

    def __init__(self, plan: Plan, spec: ServerSpec, model: Path) -> None:
        fitting = [each for each in plan.workloads if each.suits(spec.flags)]
        fitting = [each for each in fitting if spec.only is None or each.name in spec.only]
        plan = replace(plan, workloads=fitting)
        self._plan, self._spec, self._model = plan, spec, model
        self._process: ServerProcess | None = None
        self._is_ready = False
        # A search path describes the machine, not the server.
        env = [f"{name}={value}" for name, value in spec.env.items() if not name.endswith("PATH")]
        self.result: ServerResult = {
            "name": spec.name,
            "streams": spec.streams,
            "is_baseline": spec.is_baseline,
            "flags": [*env, *spec.flags],
            "settings": {},
            "start_seconds": None,
            "workloads": {workload.name: new_outcome() for workload in plan.workloads},
            "profiles": {},
            "sweep": None,
        }
        self._steps = self._plan_steps()

    def run(self, save: Callable[[], None]) -> None:
        try:
            save()
            for index, step in enumerate(self._steps):
                start = None if self._is_ready else self._start()
                if start and start["status"] != "ok":
                    for skipped in self._steps[index:]:
                        skipped.outcome["status"] = "did not start"
                        skipped.outcome["error"] = start["error"]
                    return
                self._attempt(step, self._plan.step_timeout)
                save()
        finally:
            self._stop()
            save()

    def _plan_steps(self) -> list[Step]:
        steps, last = [], []
        for workload in self._plan.workloads:
            outcome = self.result["workloads"][workload.name]
            step = Step(workload.name, outcome, partial(self._repeat, workload))
            if isinstance(workload, Burst):
                last.append(step)
            else:
                steps.append(step)
        if self._spec.name in self._plan.swept:
            outcome = self.result["sweep"] = new_outcome()
            steps.append(Step("sweep", outcome, self._sweep))
        # The profiler's hooks outlive it and slow every launch, so it follows what is timed.
        if self._spec.name in self._plan.profiled:
            for workload in self._plan.workloads:
                if workload.name in PROFILED:
                    outcome = self.result["profiles"][workload.name] = new_outcome()
                    action = partial(self._profile, workload)
                    steps.append(Step(f"profile of {workload.name}", outcome, action))
        return steps + last

    def _start(self) -> Outcome:
        if self._spec.url is None:
            self._say("starting")
            self._process = ServerProcess(self._spec, self._model, self._plan.log)
        step = Step("start", new_outcome(), self._get_ready)
        self._attempt(step, self._plan.start_timeout)
        self._is_ready = step.outcome["status"] == "ok"
        return step.outcome

    def _stop(self) -> None:
        if self._process:
            self._process.kill()
        self._process, self._is_ready = None, False

    def _attempt(self, step: Step, timeout: float) -> None:
        """Run the step and fill in its outcome."""
        outcome, began = step.outcome, time.monotonic()
        try:
            asyncio.run(asyncio.wait_for(self._run_unless_crashed(step), timeout))
            outcome["status"] = "ok"
        except ServerCrashed as error:
            outcome["status"] = "crashed"
            outcome["error"] = (self._process and self._process.last_error()) or str(error)
            self._stop()
        except asyncio.TimeoutError:
            outcome["status"], outcome["error"] = "timed out", f"not done after {timeout:g} s"
            self._stop()
        except Exception as error:  # One bad step must not cost the rest of the run.
            outcome["status"] = "failed"
            outcome["error"] = str(error) if isinstance(error, StepFailed) else repr(error)
        self._say(f"{step.label}: {_describe(outcome)} ({time.monotonic() - began:.1f} s)")

    async def _run_unless_crashed(self, step: Step) -> None:
        url = self._process.url if self._process else str(self._spec.url)
        async with connect(url, self._plan.vocab_size) as client:
            work = asyncio.ensure_future(step.action(client, step.outcome["values"]))
            tasks = [work]
            if self._process:
                tasks.append(asyncio.ensure_future(self._process.wait_for_crash()))
            try:
                await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                if not work.done():
                    raise ServerCrashed(f"the server died: see {self._plan.log.name}")
                work.result()
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)

    async def _get_ready(self, client: Client, _: list[Any]) -> None:
        began = time.monotonic()
        while True:
            try:
                await client.ping()
                break
            except ServerCrashed as error:
                if self._process is None:
                    raise StepFailed(f"nothing answers at {client.url}: start it first") from error
                await asyncio.sleep(_READY_POLL_SECONDS)
        self.result["start_seconds"] = round(time.monotonic() - began, 1)
        if self._plan.warms_up:
            await warm_up_server(client)
        info = await client.server_info()
        self.result["settings"] = {key: info.get(key) for key in _SETTINGS}

    async def _repeat(self, workload: Workload, client: Client, values: list[Any]) -> None:
        await workload.warm_up(client)
        began = time.monotonic()
        for done in range(1, (self._plan.repeats if workload.is_repeated else 1) + 1):
            values.append(await workload.measure(client, self._spec.traits))
            if (time.monotonic() - began) / done * (done + 1) > self._plan.repeat_seconds:
                break

    async def _sweep(self, client: Client, values: list[Any]) -> None:
        await sweep(client, self._plan.log, values)

    async def _profile(self, workload: Workload, client: Client, values: list[Any]) -> None:
        values.append(await profile(workload, client))

    def _say(self, message: str) -> None:
        shape = "" if self._plan.model else f" n={self._spec.streams}"
        print(f"[{self._spec.name}{shape}] {message}", flush=True)


def _describe(outcome: Outcome) -> str:
    if outcome["error"]:
        return f"{outcome['status']}: {outcome['error']}"
    numbers = [value for value in outcome["values"] if isinstance(value, int | float)]
    return f"{statistics.median(numbers):.6g}" if numbers else "ok"

"""The commands that users wait for, at their usual size and at ten times that."""

import asyncio
import importlib.util
import itertools
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks import results, tables
from benchmarks.client import Client
from benchmarks.errors import StepFailed, UsageError
from benchmarks.runner import Plan, run_plan
from benchmarks.workloads import ServerTraits, Workload
from scale_seq.stack.series import DEFAULT_PATCHES, Stack

_TIMES = (1, 10)
_URL = "URL"
_VERIFIED_TOKENS = 192
_MESSAGE = (
    "{name}: a line\n\nWhy: to be timed.\n\nDrop when: it is.\n\nPatch-File: fixes/{name}.patch"
)


@dataclass(frozen=True)
class Command(Workload):
    arguments: tuple[object, ...]

    unit = "s"
    is_repeated = False

    async def measure(self, client: Client, traits: ServerTraits) -> float:
        words = [client.url if word is _URL else str(word) for word in self.arguments]
        began = time.perf_counter()
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "scale_seq", *words),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        try:
            output, _ = await process.communicate()
        except asyncio.CancelledError:
            process.kill()
            raise
        if process.returncode:
            raise StepFailed(output.decode(errors="replace").strip()[-300:])
        return time.perf_counter() - began


def _list_commands(model: Path, streams: int, times: int, folder: Path) -> list[Workload]:
    expanded, tree = folder / "expanded", _copy_sglang(folder / "sglang", times)
    fork, in_fork = folder / "fork", ("--patches", folder / "patches")
    release = _make_fork(fork, folder / "patches", times)
    commands = {
        "expand": (model, expanded, "--streams", min(streams * times, 64 // streams * streams)),
        "doctor": (expanded, "--gpu-memory", 79.6),
        "verify": (model, "--url", _URL, "--tokens", _VERIFIED_TOKENS * times),
        "revert": (tree,),
        "apply": (tree,),
        "status": (tree,),
        "export": (fork, *in_fork),
        "checkout": (folder / "checkout", *in_fork),
        "rebase": ("--onto", release, "--dir", folder / "rebased", *in_fork),
    }
    return [Command(f"{name}-{times}x", None, (name, *rest)) for name, rest in commands.items()]


def _copy_sglang(copy: Path, times: int) -> Path:
    """This environment's, with as many times the files."""
    spec = importlib.util.find_spec("sglang")
    assert spec and spec.origin
    package, ignore = Path(spec.origin).parent, shutil.ignore_patterns("__pycache__", "*.so")
    shutil.copytree(package, copy, ignore=ignore)
    for index in range(1, times):
        shutil.copytree(package, copy / f"more_{index}", ignore=ignore)
    return copy


def _make_fork(checkout: Path, patches: Path, times: int) -> str:
    """A checkout with as many times the patches, yet to be exported. Returns its release."""

    def run(*words: object) -> str:
        return subprocess.check_output(list(map(str, words)), cwd=checkout.parent, text=True)

    shutil.copytree(DEFAULT_PATCHES, patches)
    run(sys.executable, "-m", "scale_seq", "checkout", checkout, "--patches", patches)
    git = (
        "git",
        "-C",
        checkout,
        "-c",
        "user.name=benchmark",
        "-c",
        "user.email=benchmark@localhost",
    )
    count = (times - 1) * int(run(*git, "rev-list", "--count", "upstream..HEAD"))
    files = sorted(checkout.glob("python/sglang/kernels/**/*.py"))
    for index, file in zip(range(count), itertools.cycle(files)):
        file.write_bytes(b"# %d\n" % index + file.read_bytes())
        message = _MESSAGE.format(name=f"more-{index}")
        run(*git, "commit", "--quiet", "--no-gpg-sign", "--message", message, file)
    return Stack(patches).default_version


def measure(plan: Plan) -> results.Run:
    from scale_seq.models.source import open_source

    if len(plan.servers) > 1 or not plan.model:
        raise UsageError("--commands needs --model, and at most one server")
    config, given = open_source(str(plan.model)).config, plan.servers[0]
    server = replace(given, flags=("--skip-server-warmup", *given.own_flags))
    with tempfile.TemporaryDirectory(prefix="commands-") as name:
        workloads = [
            command
            for times in _TIMES
            for command in _list_commands(
                plan.model, config.num_streams, times, Path(name, str(times))
            )
        ]
        return run_plan(replace(plan, servers=[server], workloads=workloads, warms_up=False))


def report(run: results.Run) -> str:
    seconds = {name: f"{value:.2f}" for (_, name), value in results.medians(run).items()}
    names = dict.fromkeys(name.partition("-")[0] for name in run["servers"][0]["workloads"])
    rows = [[name, *(seconds.get(f"{name}-{times}x", "") for times in _TIMES)] for name in names]
    return tables.table(["Command", "Seconds", "At ten times the size"], rows) + "\n"

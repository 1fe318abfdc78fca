"""The servers to measure, as the command line describes them."""

import re
import shlex
import shutil
import sys
from dataclasses import dataclass, field
from itertools import takewhile

from benchmarks import shapes
from benchmarks.errors import UsageError
from benchmarks.quantised import PRESETS
from benchmarks.workloads import ServerTraits

BASELINE_NAME = "baseline"

_OUR_PROGRAM = (sys.executable, "-m", "sglang.launch_server")
COMMON_FLAGS = (
    "--load-format dummy --skip-tokenizer-init --skip-server-warmup "
    f"--mem-fraction-static 0.82 --max-running-requests 32 --context-length {shapes.CONTEXT_TOKENS}"
).split()
_PUBLISHED_FLAGS = (
    "--trust-remote-code --tp-size 1 --chunked-prefill-size -1 --attention-backend fa3 "
    "--cuda-graph-max-bs 128 --cuda-graph-bs 1 2 4 8 16 32 64 128"
)
_SERVER = re.compile(r"(?P<name>\w[\w.+-]*)(@(?P<streams>[1-9]\d*))?(=(?P<how>.*))?", re.DOTALL)
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")


@dataclass(frozen=True)
class ServerSpec:
    """A server to start from `program` and `flags`, or one that already runs at `url`."""

    name: str
    streams: int
    url: str | None = None
    program: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)
    only: frozenset[str] | None = None  # the workloads that it is for

    @property
    def own_flags(self) -> tuple[str, ...]:
        """Without those for a shape with dummy weights."""
        return self.flags[len(COMMON_FLAGS) :]

    @property
    def is_baseline(self) -> bool:
        return self.name == BASELINE_NAME

    @property
    def traits(self) -> ServerTraits:
        if self.is_baseline:
            # The published patch counts its pool in rows, and admits more samples than it holds.
            return ServerTraits(8, pool_entries_per_token=self.streams, outgrows_its_pool=True)
        return ServerTraits()


def parse_server(text: str, default_streams: int) -> ServerSpec:
    """Read `NAME[@STREAMS][=HOW]`, where HOW is a URL or `[VAR=value...] [PROGRAM] [--flag...]`."""
    match = _SERVER.fullmatch(text)
    if not match:
        raise UsageError(
            f"cannot read the server {text!r}: write NAME[@STREAMS][=HOW], "
            "as in 'triton=--attention-backend triton' or 'stock@1'"
        )
    name, how = match["name"], (match["how"] or "").strip()
    streams = int(match["streams"] or default_streams)
    if how.startswith(("http://", "https://")):
        return ServerSpec(name, streams, url=how.rstrip("/"))

    try:
        words = shlex.split(how)
    except ValueError as error:
        raise UsageError(
            f"cannot read the command of {name}: {error}. Check its quotes."
        ) from error
    assignments = list(takewhile(_ASSIGNMENT.match, words))
    env = dict(word.split("=", 1) for word in assignments)
    words = words[len(assignments) :]
    program = tuple(takewhile(lambda word: not word.startswith("--"), words))
    if program and not shutil.which(program[0], path=env.get("PATH")):
        raise UsageError(
            f"cannot start {name}: {program[0]!r} is not a program. Give its full path."
        )
    if name == BASELINE_NAME and not program:
        raise UsageError(
            "the baseline needs the command that launches the published patch, "
            "as in --baseline 'VENV/bin/python -m sglang.launch_server'"
        )
    published = _PUBLISHED_FLAGS.split() if name == BASELINE_NAME else []
    preset = PRESETS[name].flags if name in PRESETS and not how else []
    # The user's flags come last, where sglang lets them win.
    flags = (*COMMON_FLAGS, *published, *preset, *words[len(program) :])
    return ServerSpec(name, streams, program=program or _OUR_PROGRAM, flags=flags, env=env)


def parse_servers(texts: list[str], default_streams: int) -> list[ServerSpec]:
    specs = [parse_server(text, default_streams) for text in texts]
    keys = [(spec.name, spec.streams) for spec in specs]
    for name, streams in keys:
        if keys.count((name, streams)) > 1:
            raise UsageError(f"two servers are called {name} at n={streams}: rename one")
    return specs

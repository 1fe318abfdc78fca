"""Keep a real server under a seeded mix of requests, and compare every answer with the reference.

    python -m support.soak --requests 2000 --seed 1 [--streams 4] [-- more server flags]

A seed repeats the requests and their order, but not the timing between them.
"""

import argparse
import asyncio
import functools
import multiprocessing
import os
import random
import shlex
import sys
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

from support.checkpoints import write_checkpoint
from support.parity import BFLOAT16, FLOAT32, Gap, regret
from support.reference import Reference
from support.scenarios import SMALL_POOL
from support.server import Server
from support.soak_client import Client
from support.soak_traffic import Traffic

FLAGS = {
    "cpu": f"{SMALL_POOL} 384 --page-size 8 --chunked-prefill-size 32",
    "cuda": f"{SMALL_POOL} 1024 --page-size 16 --chunked-prefill-size 64 "
    "--mem-fraction-static 0.95 --max-running-requests 32 --decode-log-interval 1000 "
    "--cuda-graph-bs-decode 1 2 4 8 16 32 --cuda-graph-bs-prefill 4 8 16 32 64",
}
ENV = {
    "SGLANG_SCALE_SEQ_CASCADE": "on",
    "SGLANG_ENABLE_STRICT_MEM_CHECK_DURING_IDLE": "1",  # a lost slot stops the server
}
CONCURRENCY = {"cpu": 16, "cuda": 48}
MAX_ROUND_REQUESTS = 200
MIXED_UNSCORED_SHARE = 0.9  # sglang mixes only requests that ask for no log-probabilities
EVENTS = (
    "requests",
    "finished",
    "streamed",
    "ended by a stop token",
    "fresh prompts",
    "chunked prompts",
    "retractions",
    "aborts",
    "hang-ups",
    "flushes",
    "flushes asked for under load",
    "idle points with every slot free or cached",
)


class Verdict(NamedTuple):
    """One answer beside the reference."""

    gap: Gap
    num_tokens: int
    regret: float  # how far an output token lies below the reference's likeliest, at most


@functools.cache
def _load(reference_class, model):
    return reference_class(model)


def judge(reference_class, model, ids, logprobs, num_output):
    rows = _load(reference_class, model).distributions(ids[:-1])
    theirs = rows[torch.arange(len(rows)), ids[1:]]
    gap = Gap.between(logprobs, theirs[-len(logprobs) :]) if logprobs else Gap(0.0, 0.0)
    return Verdict(gap, len(logprobs), regret(rows, ids[-num_output:]))


class Soak:
    """`workers` is an executor in which the reference runs, beside the traffic."""

    def __init__(self, server, workers, reference_class=Reference):
        self.server, self.workers = server, workers
        self.judge = functools.partial(judge, reference_class, server.model)
        self.tolerance = FLOAT32 if server.device == "cpu" else BFLOAT16
        self.events = Counter(dict.fromkeys(EVENTS, 0))
        self.metrics = {}
        self.answers = []  # each completion with its verdict to come
        if not server.info["disable_radix_cache"]:
            self.events["prefix hits"] = 0
            self.metrics["evicted tokens"] = ("evicted_tokens_total",)
        self.expected = set(self.events)
        for phase in ("decode", "prefill"):
            if server.device != "cpu" and server.info[f"cuda_graph_backend_{phase}"] != "disabled":
                series = ("cuda_graph_passes_total", f"{phase}_cuda_graph")
                self.metrics[f"{phase} graph replays"] = series
        self.expected |= set(self.metrics)

    def run(self, num_requests, seed):
        """Print the figures. Raise `AssertionError`, with the seed, on any fault."""
        start = time.monotonic()
        try:
            self._drive(num_requests, seed)
            faults = [f"never happened: {name}" for name in self.expected if not self.events[name]]
        except Exception:
            faults = [traceback.format_exc(), f"The server's log ends:\n{self.server.log[-3000:]}"]
        for name, count in self.events.items():
            print(f"{count:>10,}  {name}")
        faults += self._weigh_answers()
        print(f"seed {seed}, {time.monotonic() - start:.0f} s")
        if faults:
            raise AssertionError("\n".join([*faults, f"The soak failed with --seed {seed}."]))

    def _drive(self, num_requests, seed):
        server, info = self.server, self.server.info
        before = {name: server.metric(*series) for name, series in self.metrics.items()}
        traffic = Traffic(
            seed,
            page=info["page_size"],
            chunk=info["chunked_prefill_size"],
            pool=server.pool_tokens,
            unscored_share=MIXED_UNSCORED_SHARE if info["enable_mixed_chunk"] else 0,
        )
        client = Client(server, CONCURRENCY[server.device], self.events, self._compare)
        round_requests = min(MAX_ROUND_REQUESTS, -(-num_requests // 3))
        for index, conversations in enumerate(traffic.rounds(num_requests, round_requests)):
            asyncio.run(client.play(conversations))
            server.assert_idle()
            self.events["idle points with every slot free or cached"] += 1
            if index % 3 == 1:  # the other rounds start on a full cache
                server.flush()
                self.events["flushes"] += 1
        for name, series in self.metrics.items():
            self.events[name] = int(server.metric(*series) - before[name])
        server.flush()  # the scheduler has outlived its own last count of the slots

    def _compare(self, completion):
        work = (completion.ids, completion.logprobs, len(completion.output))
        self.answers.append((completion, self.workers.submit(self.judge, *work)))

    def _weigh_answers(self):
        """Print how close the answers came, and return the faults."""
        if not self.answers:
            return ["no answer was compared"]
        completions, verdicts = zip(*((c, v.result()) for c, v in self.answers), strict=True)
        num_tokens = sum(verdict.num_tokens for verdict in verdicts)
        mean = sum(verdict.gap.mean * verdict.num_tokens for verdict in verdicts) / num_tokens
        largest, limit = max(verdict.gap.largest for verdict in verdicts), self.tolerance
        print(
            f"{len(verdicts):,} answers with {num_tokens:,} log-probabilities beside the "
            f"reference: mean gap {mean:.2g} (limit {limit.mean}), "
            f"largest {largest:.2g} (limit {limit.largest})"
        )
        wrong = [
            f"  {verdict} for the prompt {completion.prompt}, with {completion.meta}"[:2000]
            for completion, verdict in zip(completions, verdicts, strict=True)
            if not (verdict.gap.largest <= limit.largest and verdict.regret <= 2 * limit.largest)
        ]
        faults = [f"{len(wrong)} answers differ from the reference:", *wrong[:3]] if wrong else []
        return faults if mean <= limit.mean else [*faults, "the mean gap exceeds its limit"]


def short_soak(server, num_requests, seed, reference_class=Reference):
    """For tests, which have no time to start processes."""
    with ThreadPoolExecutor(1) as workers:
        Soak(server, workers, reference_class).run(num_requests, seed)


def _parse_arguments():
    parser = argparse.ArgumentParser(prog="make soak", description=__doc__.splitlines()[0])
    parser.add_argument("--requests", type=int, help="default: 10,000 on a GPU, else 2,000")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--streams", type=int, default=4, help="n, the rows of a token")
    parser.add_argument("flags", nargs="*", help="more flags for the server, after --")
    args = parser.parse_args()
    args.device = "cuda" if torch.cuda.is_available() else "cpu"
    if args.requests is None:
        args.requests = 2000 if args.device == "cpu" else 10000
    if min(args.requests, args.streams) < 1:
        parser.error("--requests and --streams must be at least 1")
    return args


def main():
    args = _parse_arguments()
    repeat = ["--requests", args.requests, "--seed", args.seed, "--streams", args.streams]
    repeat = shlex.join(map(str, repeat + ["--"] * bool(args.flags) + args.flags))
    flags = " ".join([FLAGS[args.device], *args.flags])
    print(f"Soak on {args.device}: {repeat}\nServer flags: {flags}", flush=True)
    os.environ["OMP_NUM_THREADS"] = "1"
    num_workers = min(max((os.cpu_count() or 1) - 6, 1), 8)  # the server and the client come first
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(num_workers, spawn) as pool:
        model = write_checkpoint(Path(folder) / "model", args.streams)
        for _ in range(num_workers):  # they start while the server does
            pool.submit(judge, Reference, model, [0, 0], [0.0], 1)
        try:
            with Server(model, folder, flags, device=args.device, env=ENV) as server:
                Soak(server, pool).run(args.requests, args.seed)
        except (AssertionError, RuntimeError) as error:
            sys.exit(f"{error}\nRepeat it with: make soak ARGS={shlex.quote(repeat)}")
    print("The soak passed.")


if __name__ == "__main__":
    main()

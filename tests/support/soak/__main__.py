"""Keep real servers under a seeded mix of requests, and compare every answer with the reference.

A run is several rounds, each with a server whose flags are drawn from the seed. A seed repeats
the flags, the requests and their order, but not the timing between them.
"""

import argparse
import json
import math
import os
import random
import shlex
import sys
import tempfile
import time
from pathlib import Path

import torch

from support.soak import pairs
from support.soak.plans import draw_plan, plan_for
from support.soak.report import Report
from support.soak.rounds import run_rounds

ROUND_REQUESTS = {"cpu": 1250, "cuda": 2250}


def _parse_arguments():
    parser = argparse.ArgumentParser(prog="make soak", description=__doc__)
    add = parser.add_argument
    add("--requests", type=int, help="in all rounds; default: 10,000 on a GPU, else 2,000")
    add("--seed", type=int, default=random.randrange(10**6))
    add("--streams", type=int, help="n, the rows of a token; default: drawn for each round")
    add("--speculation", action="store_true", help="draw a draft for each round")
    add("--lora", action="store_true", help="serve adapters that come and go")
    add("--windows", action="store_true", help="give every round a sliding window, not a third")
    add("--pairs", action="store_true", help="a round for each of a set that pairs all features")
    add("--rounds", type=int, help="default: one for 2,250 requests on a GPU, else for 1,250")
    add("--round", type=int, help="run only this round, counted from 1")
    add("--jobs", type=int, help="rounds side by side; default: two for three cores")
    add("--seconds", type=int, help="send no more requests after this long")
    add("--json", type=Path, help="write the figures and faults to this file, after each round")
    add("--keep", type=Path, help="keep each round's flags, log and faults in this folder")
    add("flags", nargs="*", help="flags for every round's server, after --")
    args = parser.parse_args()
    for name in ("requests", "streams", "rounds", "round", "jobs", "seconds"):
        if getattr(args, name) is not None and getattr(args, name) < 1:
            parser.error(f"--{name} must be at least 1")
    args.device = "cuda" if torch.cuda.is_available() else "cpu"
    args.requests = args.requests or (2000 if args.device == "cpu" else 10000)
    if args.pairs:
        args.sets = pairs.covering_sets(pairs.soaked(args.device, torch.cuda.device_count()))
        args.rounds = len(args.sets)
    args.rounds = args.rounds or math.ceil(args.requests / ROUND_REQUESTS[args.device])
    args.jobs = args.jobs or max(1, len(os.sched_getaffinity(0)) * 2 // 3)
    if not (args.round or 1) <= args.rounds <= args.requests:
        parser.error("--round must be at most --rounds, and that at most --requests")
    return args


def _command(args, number):
    """What repeats the round of that number, or with None the whole run."""
    given = {name: getattr(args, name) for name in ("requests", "seed", "rounds", "streams")}
    given["round"] = number
    words = [f"--{name} {value}" for name, value in given.items() if value is not None]
    words += [
        f"--{name}" for name in ("speculation", "lora", "windows", "pairs") if getattr(args, name)
    ]
    words += ["--", shlex.join(args.flags)] if args.flags else []
    return f"make soak ARGS={shlex.quote(' '.join(words))}"


def _write_json(args, rounds, total):
    content = {"seed": args.seed, "device": args.device, "total": total.figures(), "rounds": rounds}
    args.json.parent.mkdir(parents=True, exist_ok=True)
    args.json.write_text(json.dumps(content, indent=1))


def main():
    args, start = _parse_arguments(), time.time()
    numbers = [args.round] if args.round else range(1, args.rounds + 1)
    given = (args.device, args.streams, args.flags, args.speculation, args.lora, args.windows)
    plans = [
        plan_for(args.sets[number - 1], args.seed, number, *given[:3])
        if args.pairs
        else draw_plan(args.seed, number, *given)
        for number in numbers
    ]
    for plan in plans:
        plan.num_requests = len(range(plan.number - 1, args.requests, args.rounds))
        plan.command = _command(args, plan.number)
        plan.deadline = start + (args.seconds or math.inf)
    print(f"Soak on {args.device}: {_command(args, args.round)}", *plans, sep="\n", flush=True)
    total, rounds, repeats = Report(), [], []
    with tempfile.TemporaryDirectory() as scratch:
        for plan, report in run_rounds(plans, args.jobs, args.keep or Path(scratch)):
            total.add(report)
            print(
                f"Round {plan.number} {'FAILED' if report.faults else 'passed'}: "
                f"{report.events['requests']:,} requests, at {time.time() - start:.0f} s",
                *report.describe_faults(),
                sep="\n",
                flush=True,
            )
            if report.faults:
                kinds = "; ".join(report.faults)
                repeats.append(f"Round {plan.number}: {kinds}. Repeat it with: {plan.command}")
            rounds.append({"plan": str(plan), "command": plan.command, **report.figures()})
            if args.json:
                _write_json(args, rounds, total)
    print(f"{total}\nseed {args.seed}, {time.time() - start:.0f} s", flush=True)
    if (unsent := sum(plan.num_requests for plan in plans) - total.events["requests"]) > 0:
        print(f"{unsent:,} of the requests were not sent.", flush=True)
    if problems := [*total.describe_missing(), *repeats]:
        sys.exit("\n".join([*problems, f"The soak failed: {_command(args, args.round)}"]))
    print("The soak passed.")


if __name__ == "__main__":
    main()

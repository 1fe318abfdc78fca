"""Runs each round in a process of its own, so that no failure stops or hides another round."""

import json
import multiprocessing
import multiprocessing.connection
import re
import signal
import sys
import tempfile
import threading
import time
import traceback
from dataclasses import replace
from pathlib import Path

import torch

from scale_seq.models.rules import features
from scale_seq.serving.local import SHARING_A_CARD, sharing_a_card
from support import drafts, parallel, quantised, stored_pages
from support.checkpoints import write_checkpoint
from support.server import Server
from support.soak.client import JOURNAL
from support.soak.report import Fault, Report
from support.soak.run import soak_server
from support.soak.watchdog import OVERRUN

GRACE_SECONDS = 20  # for the requests that are in flight at a round's deadline


def run_rounds(plans, num_jobs, folder):
    """Yields each plan with its report, as the rounds end."""
    # A fork saves the imports, but cannot follow a look at the GPU.
    context = multiprocessing.get_context("fork" if plans[0].device == "cpu" else "spawn")
    folder.mkdir(parents=True, exist_ok=True)
    _unwind_on_sigterm()
    waiting, running = list(plans), {}
    try:
        while waiting or running:
            while waiting and len(running) < num_jobs:
                plan = waiting.pop(0)
                receiver, sender = context.Pipe(duplex=False)
                process = context.Process(target=_report_round, args=(plan, folder, sender))
                process.start()
                sender.close()
                running[receiver] = plan, process
            for receiver in multiprocessing.connection.wait(list(running)):
                plan, process = running.pop(receiver)
                yield plan, _collect(receiver, process)
    finally:
        for _, process in running.values():
            process.terminate()
            process.join()


def _unwind_on_sigterm():
    """A server has a process group of its own, and would outlive us."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))


def _collect(receiver, process):
    try:
        return receiver.recv()
    except EOFError:
        process.join()
        report = Report()
        report.fault(Fault("the round's process died", detail=f"exit code {process.exitcode}"))
        return report
    finally:
        process.join()


def _report_round(plan, folder, sender):
    _unwind_on_sigterm()
    torch.set_num_threads(1)
    sender.send(run_round(plan, folder))


def run_round(plan, folder):
    folder = Path(tempfile.mkdtemp(prefix=f"round-{plan.number}-", dir=folder)).resolve()
    (folder / "plan.txt").write_text(f"{plan}\n{plan.command}\n")
    report = Report()
    try:
        if time.time() < plan.deadline:
            _soak(plan, folder, report)
    except Exception:
        report.fault(Fault("the round could not run", detail=traceback.format_exc()))
    if report.faults:
        (folder / "faults.json").write_text(json.dumps(report.examples, indent=1))
    else:
        (folder / JOURNAL).unlink(missing_ok=True)
    return report


def _write_models(plan, folder):
    """The checkpoint, and the flags with those that name its draft."""
    if features.QUANTISED.title in plan.features:
        recipe = replace(quantised.compressed(quantised.w4a16(64)), shape=plan.config)
        return quantised.write(folder / "model", recipe, plan.streams), plan.flags
    if not plan.draft:
        return write_checkpoint(folder / "model", plan.streams, **plan.config), plan.flags
    model = drafts.write_target_for(plan.draft, folder / "model", plan.streams, **plan.config)
    return model, f"{drafts.prepare(plan.draft, folder / 'draft')} {plan.flags}"


def _placed(flags, device):
    """The flags and variables with which the server's ranks find their cores or their card."""
    tp_size, pp_size, dp_size = (
        int((re.findall(rf"--{kind}-size (\d+)", flags) or [1])[-1]) for kind in ("tp", "pp", "dp")
    )
    if device == "cpu" and tp_size * pp_size * dp_size > 1:
        return flags, parallel.cpu_ranks(tp_size, tp_size * pp_size * dp_size)
    if dp_size > 1 and torch.cuda.device_count() == 1:
        return f"{flags} {SHARING_A_CARD}", sharing_a_card()
    return flags, {}


def _soak(plan, folder, report):
    def overrun():
        with server.log_file.open("a") as log:  # where the watchdog finds the cause
            print(OVERRUN, file=log)
        server.stop()

    with tempfile.TemporaryDirectory() as scratch:
        model, flags = _write_models(plan, Path(scratch))
        env = plan.env
        if "--enable-hierarchical-cache" in flags:
            env = stored_pages.environment(Path(scratch, "pages"), plan.device) | env
        flags, placed = _placed(flags, plan.device)
        server = Server(model, folder, flags, device=plan.device, env=env | placed)
        seconds = min(plan.deadline + GRACE_SECONDS - time.time(), threading.TIMEOUT_MAX)
        timer = threading.Timer(seconds, overrun)
        timer.start()
        try:
            with server:
                soak_server(server, report, plan.num_requests, plan.seed, deadline=plan.deadline)
            for name in (report.of_features & set(report.missing)) if plan.features else ():
                report.fault(Fault(f"a feature did not act: {name}"))
        finally:
            timer.cancel()

"""Count what a server's scheduler does in Python. Unlike a clock, counts ignore a busy machine."""

import contextlib
import json
import signal
import time
from types import SimpleNamespace

import psutil

from support.parity import random_prompt
from support.stock import python_path

# One signal starts the count, and the next one stops it. Each is answered with a file.
SITECUSTOMIZE = """
import json, os, signal, sys, tracemalloc

calls = 0

def count(frame, event, arg):
    global calls
    calls += event in ("call", "c_call")

def toggle(*_):
    global calls
    starting = not tracemalloc.is_tracing()
    sys.setprofile(None)
    answer = os.path.join(os.path.dirname(__file__), "answer")
    with open(answer + ".part", "w") as file:
        json.dump({"calls": calls, "peak_bytes": tracemalloc.get_traced_memory()[1]}, file)
    os.replace(answer + ".part", answer)
    calls = 0
    tracemalloc.start() if starting else tracemalloc.stop()
    sys.setprofile(count if starting else None)

signal.signal(signal.SIGVTALRM, toggle)
"""


def scheduler_process(server):
    children = psutil.Process(server.process.pid).children()
    (scheduler,) = (child for child in children if "::scheduler" in " ".join(child.cmdline()))
    return scheduler


class HostCost:
    """Start the server with `env`."""

    def __init__(self, folder):
        folder.mkdir()
        (folder / "sitecustomize.py").write_text(SITECUSTOMIZE)
        self.answer, self.env = folder / "answer", {"PYTHONPATH": python_path(folder)}

    def assert_flat(self, server, rng, usual_tokens):
        """A token of ten times the usual prompt costs no more."""
        lengths = (usual_tokens, 10 * usual_tokens)
        for length in lengths:  # first calls fill caches and compile kernels
            server.generate(random_prompt(rng, length), 2)
        usual, tenfold = (self._of_a_token(server, rng, length) for length in lengths)
        print(usual, tenfold)
        for before, after in zip(usual, tenfold, strict=True):
            assert 0 < after <= 1.25 * before

    def _of_a_token(self, server, rng, length, steps=16):
        """Calls and bytes for a token of the prompt, and calls for a token of the output."""
        found = []
        for new_tokens in (1, 1 + steps):
            server.flush()
            with self._counting(server) as cost:
                server.generate(random_prompt(rng, length), new_tokens)
            found.append(cost)
        prefill, whole = found
        decode_calls = (whole.calls - prefill.calls) / steps
        return prefill.calls / length, whole.peak_bytes / length, decode_calls

    @contextlib.contextmanager
    def _counting(self, server):
        """Yields an object that has `calls` and `peak_bytes` once the block has ended."""
        scheduler, cost = scheduler_process(server), SimpleNamespace()
        self._toggle(scheduler)
        try:
            yield cost
        finally:
            vars(cost).update(self._toggle(scheduler))

    def _toggle(self, scheduler):
        self.answer.unlink(missing_ok=True)
        scheduler.send_signal(signal.SIGVTALRM)
        deadline = time.monotonic() + 60
        while not self.answer.exists():
            assert time.monotonic() < deadline, "the scheduler does not answer"
            time.sleep(0.01)
        return json.loads(self.answer.read_text())

"""GPU servers start slowly and use little of a card, so the tests start theirs side by side."""

import os
from dataclasses import dataclass, field

import pytest

from support.checkpoints import write_checkpoint
from support.reference import Reference
from support.server import Server

# Few graphs, for a quick start. Batches of 3 and 5, and most prompts, need padding.
GRAPHS = "--cuda-graph-bs-decode 1 2 4 8 16 --cuda-graph-bs-prefill 4 8 16 32 64 128"
GPU_FLAGS = (
    f"--mem-fraction-static 0.95 --max-total-tokens 2048 --max-running-requests 16 {GRAPHS} "
    "--chunked-prefill-size 128 --decode-log-interval 1"
)
SERVER_BYTES = 3 * 2**30  # a tiny server, nearly all of it CUDA's own


@dataclass(eq=False)
class Setup:
    """A tiny checkpoint and how to serve it. Tests that name the same object share the server."""

    name: str
    streams: int
    flags: str = ""
    env: dict = field(default_factory=dict)
    config: dict = field(default_factory=dict)
    graphs: str = field(default=GRAPHS, kw_only=True)
    num_ranks = 1

    def start(self, folder):
        model = write_checkpoint(folder / "model", self.streams, **self.config)
        flags = f"{GPU_FLAGS.replace(GRAPHS, self.graphs)} {self.flags}"
        return Server(model, folder, flags, device="cuda", env=self.env)

    def reference(self, server):
        return Reference(server.model)


def serving(*setups):
    """Run a test once for each setup. Its `served` fixture is the server and its reference."""
    return pytest.mark.parametrize("served", setups, indirect=True, ids=lambda setup: setup.name)


def setup_of(item):
    return getattr(item, "callspec", None) and item.callspec.params.get("served")


class Fleet:
    """Starts servers ahead of their tests, and stops each after its last."""

    def __init__(self, items, make_folder, capacity):
        self.last_test = {setup_of(item): item for item in items if setup_of(item)}
        self.waiting = list(self.last_test)
        self.running = {}
        self.make_folder = make_folder
        self.capacity = min(capacity, 2 * len(os.sched_getaffinity(0)))

    def start_ahead(self):
        while self.waiting and sum(setup.num_ranks for setup in self.running) < self.capacity:
            self._start(self.waiting[0])

    def server(self, setup):
        if setup not in self.running:
            self._start(setup)
        self.start_ahead()
        return self.running[setup].wait()

    def release(self, setup, item):
        if self.last_test[setup] is item:
            self.running.pop(setup).stop()

    def close(self):
        for server in self.running.values():
            server.stop()

    def _start(self, setup):
        self.waiting.remove(setup)
        self.running[setup] = setup.start(self.make_folder(setup.name))

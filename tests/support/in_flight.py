"""Requests that are known to be running or queued while a test does something else."""

import contextlib
import time

from support.replies import live_events
from support.server import Completion, generate_body


@contextlib.contextmanager
def slowed(server, seconds=0.05):
    """Each step takes at least this long."""
    assert server.post("/slow_down", {"forward_sleep_time": seconds}).ok
    try:
        yield
    finally:
        server.post("/slow_down", {"forward_sleep_time": None})


class Running:
    """A streamed request that has given its first token."""

    def __init__(self, server, prompt, new_tokens, history=(), **fields):
        self.prompt = [*history, *prompt]
        body = generate_body(prompt, new_tokens, -1, stream=True, **fields)
        self.response = server.post("/generate", body, stream=True)
        self._events = live_events(self.response)
        self._first = next(self._events)
        self.rid = self._first["meta_info"]["id"]

    def result(self):
        return Completion.parse(self.prompt, [self._first, *self._events][-1])


def wait_until_queued(server):
    deadline = time.monotonic() + 30
    while not any(load["num_waiting_reqs"] for load in server.get("/v1/loads").json()["loads"]):
        assert time.monotonic() < deadline, "no request is queued"
        time.sleep(0.02)

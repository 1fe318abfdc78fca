"""Reading the server's replies."""

import json

import pytest

from support.parity import FLOAT32


def answer(server, route, body=None):
    response = server.post(route, body)
    assert response.ok, response.text
    return response.json() if response.content else None


def events(server, route, body):
    """The parts of a stream, of server-sent events or of Ollama's lines."""
    response = server.post(route, {**body, "stream": True})
    assert response.ok, response.text
    lines = (line.removeprefix(b"data: ") for line in response.content.splitlines())
    return [json.loads(line) for line in lines if line.startswith(b"{")]


def live_events(response):
    """The server-sent events of an open stream, as they arrive."""
    lines = response.iter_lines(chunk_size=None)
    return (json.loads(line[6:]) for line in lines if line.startswith(b"data: {"))


def assert_refused(response, word):
    assert (response.status_code, word in response.text) == (400, True), response.text


def close_to(logprobs):
    return pytest.approx(logprobs, abs=FLOAT32.largest)

"""The private network in which the disaggregation tests run their servers."""

import contextlib
import subprocess
import sys
import time

import pytest
import requests

from scale_seq.serving.local import HOST, free_port
from scale_seq.serving.process import LoggedProcess
from support.network import UNSHARE, PrivateNetwork


@pytest.fixture
def network():
    if subprocess.call(" ".join([*UNSHARE, "true"]), shell=True):
        pytest.skip("this host allows no network namespace")
    with contextlib.closing(PrivateNetwork()) as network:
        yield network


def test_it_has_only_loopback(network):
    script = "import socket; print(*(name for _, name in socket.if_nameindex()))"
    names = subprocess.check_output([*network.enter, sys.executable, "-c", script], text=True)
    assert names.split() == ["lo"]


def test_a_server_inside_is_reached_only_through_a_door(network, tmp_path):
    port, text = free_port(), "a long answer " * 2**16
    (tmp_path / "answer").write_text(text)
    command = [sys.executable, "-m", "http.server", "-b", HOST, "-d", str(tmp_path), str(port)]
    server = LoggedProcess([*network.enter, *command], {}, tmp_path / "log")
    try:
        deadline = time.monotonic() + 60
        while "Serving HTTP" not in server.output():
            assert time.monotonic() < deadline, server.output()
            time.sleep(0.05)
        with pytest.raises(requests.ConnectionError):
            requests.get(f"http://{HOST}:{port}/answer")
        network.open_door((HOST, port))
        assert requests.get(f"http://{HOST}:{port}/answer").text == text
    finally:
        server.kill()

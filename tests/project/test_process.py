"""Killing a server. A worker's lock stands for its GPU memory: both go when its files close."""

import fcntl
import os
import sys
import time

import pytest

from scale_seq.serving.process import LoggedProcess

# The last thread to end frees the memory, which takes a while, and only then closes the files.
SERVER = """
import fcntl, os, threading, time
if os.fork() == 0:
    lock = open({lock!r}, "w")
    fcntl.flock(lock, fcntl.LOCK_EX)
    memory = b"x" * 2**28
    threading.Thread(target=time.sleep, args=[60]).start()
    print("ready")
    {worker}
else:
    {server}
"""
SLEEP, END_THREAD = "time.sleep(60)", "import ctypes; ctypes.CDLL(None).pthread_exit(None)"


@pytest.mark.parametrize(
    ("server", "worker"),
    [
        pytest.param("pass", SLEEP, id="the server has died"),
        pytest.param(SLEEP, END_THREAD, id="the worker's main thread ends first"),
        pytest.param(SLEEP, f"os.setsid(); {SLEEP}", id="the worker has left the group"),
    ],
)
def test_kill_returns_once_the_workers_have_let_go(tmp_path, server, worker):
    lock = tmp_path / "lock"
    script = SERVER.format(lock=str(lock), server=server, worker=worker)
    process = LoggedProcess([sys.executable, "-c", script], os.environ, tmp_path / "log")
    try:
        deadline = time.monotonic() + 30
        while "ready" not in process.output():
            assert time.monotonic() < deadline, process.output()
            time.sleep(0.02)
        time.sleep(0.1)
        assert is_held(lock)
    finally:
        process.kill()
    assert not is_held(lock)


def is_held(lock):
    with lock.open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False

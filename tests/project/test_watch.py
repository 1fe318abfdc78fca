"""What `make serve` shows of a server and how it stops it, with a script in sglang's place."""

import contextlib
import os
import shlex
import signal
import subprocess
import sys
import time

import psutil
import pytest

from devtools.project import ROOT
from scale_seq.serving.local import HOST, free_port

STOP_SIGNALS = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]
WORKER = """
import os, subprocess, sys, time
worker = subprocess.Popen(["sleep", "600"])
open("pids", "w").write(f"{os.getpid()} {worker.pid}")
print("noise")
"""
READY = "print('Load weight begin.'); print('The server is fired up and ready to roll!')\n"


@pytest.fixture
def start(tmp_path):
    """Runs the script as the server, once that has started a worker. Neither may be left."""
    started = []

    def start(script, *flags):
        (tmp_path / "sglang").mkdir()
        (tmp_path / "sglang/__init__.py").touch()
        (tmp_path / "sglang/launch_server.py").write_text(WORKER + script)
        place = ["--model-path", "my model", "--host", HOST, "--port", str(free_port())]
        watch = subprocess.Popen(
            [sys.executable, "-m", "devtools.launch.watch", "log", *place, *flags],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": str(ROOT / "scripts")},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            # A shell starts its background jobs with SIGINT ignored.
            preexec_fn=lambda: [signal.signal(s, signal.SIG_DFL) for s in STOP_SIGNALS],
        )
        started.append(watch)
        return watch

    yield start
    started[0].kill()
    started[0].communicate()
    pids = (tmp_path / "pids").read_text().split()
    wait_until(lambda: not any(is_running(int(pid)) for pid in pids))


def is_running(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize("number", STOP_SIGNALS)
def test_it_ends_with_the_next_command_and_a_signal_stops_it(start, tmp_path, number):
    watch = start(READY + "time.sleep(600)", "--api-key", "secret")
    _, *command, url, _, key = shlex.split(watch.stdout.readline())
    assert (command, key) == (["verify", "my model", "--url"], "KEY")
    watch.send_signal(number)
    shown = watch.communicate()[1]
    assert watch.returncode == 128 + number
    assert shown.startswith(f"==> Loading the weights\n==> Serving at {url} ")
    assert "noise" not in shown and "noise" in (tmp_path / "log").read_text()


def test_sigterm_lets_a_server_finish_its_requests(start, tmp_path):
    drain = "import signal\nsignal.signal(15, lambda *_: (time.sleep(0.5), sys.exit('drained')))\n"
    watch = start(drain + READY + "time.sleep(600)")
    watch.stdout.readline()
    watch.terminate()
    while "Stopping" not in watch.stderr.readline():
        assert watch.poll() is None
    watch.terminate()
    assert watch.wait() == 143 and "drained" in (tmp_path / "log").read_text()


def test_a_server_that_logs_nothing_is_ready_once_it_is_healthy(start, tmp_path):
    (tmp_path / "health").touch()
    script = """
from http.server import HTTPServer, SimpleHTTPRequestHandler
HTTPServer((sys.argv[4], int(sys.argv[6])), SimpleHTTPRequestHandler).serve_forever()
"""
    watch = start(script)
    assert "verify" in watch.stdout.readline()
    watch.terminate()
    assert watch.wait() == 143


CRASH = "print('Scheduler hit an exception: Traceback\\n{}\\n' + 'noise\\n' * 50); time.sleep(600)"


@pytest.mark.parametrize(
    ("script", "code", "message"),
    [
        ("sys.exit('Hidden Decoding: no LoRA')", 1, "did not start. Hidden Decoding: no LoRA\n"),
        (CRASH.format("a.Refused: Hidden Decoding: no"), 1, "did not start. Hidden Decoding: no\n"),
        (CRASH.format("OSError: no weights"), 1, "did not start. OSError: no weights\n"),
        ("print('odd words'); sys.exit(3)", 3, "odd words\nError: The server did not start."),
        ("os.kill(os.getpid(), 9)", 128 + 9, "did not start"),
    ],
)
def test_a_failed_start_shows_its_cause_and_the_log(start, script, code, message):
    watch = start(script)
    shown = watch.communicate()[1]
    assert watch.returncode == code
    assert message in shown and shown.endswith("The log is log\n")


def test_a_death_while_serving_is_reported(start, tmp_path):
    script = "while not os.path.exists('now'): time.sleep(0.02)\nraise OSError('lost')"
    watch = start(READY + script)
    watch.stdout.readline()
    (tmp_path / "now").touch()
    assert "The server stopped. OSError: lost" in watch.communicate()[1]
    assert watch.returncode == 1


def test_help_is_shown(start):
    watch = start("print('usage: sglang')", "--help")
    assert "usage: sglang" in watch.communicate()[0] and watch.returncode == 0

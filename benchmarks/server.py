"""A server process: starting it, noticing that it has crashed, and killing it."""

import asyncio
import ctypes
import os
import random
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.client import ADMIN_KEY
from benchmarks.specs import ServerSpec

_HOST = "127.0.0.1"
LOOPBACK_ENV = {
    # Without the two addresses, sglang probes a public one to learn its own.
    "SGLANG_HOST_IP": _HOST,
    "HOST_IP": _HOST,
    "SGLANG_ADMIN_API_KEY": ADMIN_KEY,
    "PYTHONUNBUFFERED": "1",
}

# sglang logs this and may then take many seconds to exit.
_CRASH_MARKER = re.compile(r"(Scheduler|TpModelWorkerClient|DetokenizerManager) hit an exception")
_EXCEPTION_LINE = re.compile(r"^[\w.]*(?:Error|Exception)\b.*|^.*\berror: .*", re.MULTILINE)
_POLL_SECONDS = 0.1
_EXIT_WAIT_SECONDS = 30.0
_PR_SET_PDEATHSIG = 1


class ServerProcess:
    """Starts on construction, in a process group of its own, and appends its output to `log`."""

    def __init__(self, spec: ServerSpec, model: Path, log: Path) -> None:
        port = _free_port()
        self.url = f"http://{_HOST}:{port}"
        self._log = log
        place = ["--model-path", str(model), "--host", _HOST, "--port", str(port)]
        with log.open("ab", buffering=0) as output:
            output.write(f"\n===== {spec.name}, n={spec.streams} =====\n".encode())
            self._log_start = output.tell()
            self._process = subprocess.Popen(
                [*spec.program, *place, *spec.flags],
                env=os.environ | LOOPBACK_ENV | spec.env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                preexec_fn=_die_with_parent if sys.platform == "linux" else None,
            )

    async def wait_for_crash(self) -> None:
        while self._process.poll() is None and not _CRASH_MARKER.search(self._output()):
            await asyncio.sleep(_POLL_SECONDS)

    def last_error(self) -> str | None:
        """The line of the log that best says why the server died."""
        output = self._output()
        marker = _CRASH_MARKER.search(output)
        # What follows the scheduler's own exception is only its consequences.
        lines = _EXCEPTION_LINE.findall(output[marker.start() :] if marker else output)
        return str(lines[0 if marker else -1][:300]) if lines else None

    def kill(self) -> None:
        """Kill the server and its workers, and wait until they have let go of the GPU."""
        workers: list[psutil.Process] = []
        if self._process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                workers = psutil.Process(self._process.pid).children(recursive=True)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        for worker in workers:
            with suppress(psutil.NoSuchProcess):
                worker.kill()
        self._process.wait()
        deadline = time.monotonic() + _EXIT_WAIT_SECONDS
        while any(map(_is_alive, workers)) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS / 5)

    def _output(self) -> str:
        with self._log.open("rb") as log:
            log.seek(self._log_start)
            return log.read().decode(errors="replace")


def _is_alive(process: psutil.Process) -> bool:
    try:
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


def _die_with_parent() -> None:
    """Leave no server on the GPU even if the benchmark gets SIGKILL."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _free_port() -> int:
    # Below the ephemeral range, where a polling client could take the port before the server does.
    while True:
        port = random.randrange(20_000, 30_000)
        with socket.socket() as probe, suppress(OSError):
            probe.bind((_HOST, port))
            return port

"""A server's process: starting it, reading why it died, and killing it with its workers."""

from __future__ import annotations

import ctypes
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO

import psutil

# sglang logs this and may then take many seconds to exit.
_CRASH = re.compile(r"(Scheduler|TpModelWorkerClient|DetokenizerManager) hit an exception")
_EXCEPTION_LINE = re.compile(r"^[\w.]*(?:Error|Exception)\b.*|^.*\berror: .*", re.MULTILINE)
# Alone on a line if the launcher refused, and after the exception's name if a worker did.
_REFUSAL = re.compile(r"^(?:[\w.]+: )?(Hidden Decoding: .*)", re.MULTILINE)
_POLL_SECONDS = 0.02
_EXIT_WAIT_SECONDS = 30.0
_PR_SET_PDEATHSIG = 1


class LoggedProcess:
    """Starts on construction, in a process group of its own, and appends its output to `log`.

    With `dies_with_thread` it ends with the calling thread, even if we get SIGKILL.
    """

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        log: Path,
        *,
        dies_with_thread: bool = False,
    ) -> None:
        self._log = log
        with log.open("ab", buffering=0) as output:
            self._log_start = output.tell()
            variables = {"PYTHONUNBUFFERED": "1", **environment}
            self.popen = self._start(command, variables, output, dies_with_thread)

    def _start(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        output: IO[bytes],
        dies_with_thread: bool,
    ) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            preexec_fn=_parent_death_signal() if dies_with_thread else None,
        )

    def output(self) -> str:
        with self._log.open("rb") as log:
            log.seek(self._log_start)
            return log.read().decode(errors="replace")

    def has_crashed(self) -> bool:
        return self.popen.poll() is not None or bool(_CRASH.search(self.output()))

    def refusal(self) -> str | None:
        """The lines with which the patched server refused to start."""
        found = _REFUSAL.findall(self.output())
        return "\n".join(dict.fromkeys(found)) or None

    def last_error(self) -> str | None:
        """The line of the log that best says why the server died."""
        output = self.output()
        crash = _CRASH.search(output)
        # What follows the scheduler's own exception is only its consequences.
        lines = _EXCEPTION_LINE.findall(output[crash.start() :] if crash else output)
        return str(lines[0 if crash else -1][:300]) if lines else None

    def kill(self) -> None:
        """Kill the server and its workers, and wait until they have let go of the GPU."""
        workers = _members_of(self.popen.pid)
        if self.popen.poll() is None:
            with suppress(psutil.NoSuchProcess):
                workers += psutil.Process(self.popen.pid).children(recursive=True)
        with suppress(ProcessLookupError):
            os.killpg(self.popen.pid, signal.SIGKILL)
        for worker in workers:
            with suppress(psutil.NoSuchProcess):
                worker.kill()
        self.popen.wait()
        deadline = time.monotonic() + _EXIT_WAIT_SECONDS
        while any(map(_is_alive, workers)) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)


def _members_of(group: int) -> list[psutil.Process]:
    """A dead server has no children, but its workers are still in its group."""
    members = []
    for pid in psutil.pids():
        with suppress(ProcessLookupError, psutil.NoSuchProcess):
            if os.getpgid(pid) == group:
                members.append(psutil.Process(pid))
    return members


def _is_alive(process: psutil.Process) -> bool:
    """It shows as a zombie once its main thread has ended, but its last thread frees the GPU."""
    try:
        return bool(process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    except psutil.NoSuchProcess:
        return False


def _parent_death_signal() -> Callable[[], object] | None:
    if sys.platform != "linux":
        return None
    return partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, signal.SIGKILL)

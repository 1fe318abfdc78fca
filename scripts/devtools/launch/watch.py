"""Runs the server of `make serve`, and says only how far it is, or why it stopped.

`python -m devtools.launch.watch LOG FLAG...`, inside the environment that has sglang.
"""

from __future__ import annotations

import http.client
import json
import os
import re
import shlex
import signal
import sys
import time
from argparse import Namespace
from contextlib import closing
from pathlib import Path
from types import FrameType

from devtools.launch.plan import DEMO_MODEL, read_flags
from devtools.project import shown
from devtools.steps import last_lines, say
from scale_seq.serving.local import HOST
from scale_seq.serving.process import LoggedProcess

# What sglang logs, and what we say of it.
_STAGES = {
    "Load weight begin": "Loading the weights",
    "Capture .* begin": "Capturing CUDA graphs",
}
_READY = "fired up and ready"
_POLL_SECONDS = 0.5
_HEALTH_SECONDS = 10
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class _Stopped(BaseException):
    def __init__(self, number: int) -> None:
        self.number = number


def serve(log: Path, flags: list[str]) -> int:
    """Returns the exit code, which after a signal is 128 plus its number, as in a shell."""
    chosen = read_flags(flags)
    command = [sys.executable, "-m", "sglang.launch_server", *flags]
    server = LoggedProcess(command, os.environ, log, dies_with_thread=True)
    is_ready = False
    try:
        for number in _STOP_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, _stop)
        if is_ready := _wait_until_ready(server, chosen):
            say(f"Serving at {_url(chosen)} until Ctrl-C. Next, in another terminal:")
            print(next_command(chosen), flush=True)
            server.popen.wait()
    except _Stopped as stop:
        if is_ready and stop.number == signal.SIGTERM:
            _drain(server)
        return 128 + stop.number
    finally:
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        code = server.popen.poll()
        server.kill()
    if code == 0 and not is_ready:
        print(server.output(), end="")  # It was asked for --help.
    elif code != 0:
        _explain(server, log, is_ready)
    return 1 if code is None else code if code >= 0 else 128 - code


def next_command(chosen: Namespace) -> str:
    """A key is left for the user to fill in, so that no terminal or CI log gets it."""
    if chosen.model_path != str(DEMO_MODEL):
        program = shown(Path(sys.executable).with_name("scale-seq"))
        key = ["--api-key", "KEY"] if chosen.api_key else []
        return shlex.join([str(program), "verify", chosen.model_path, "--url", _url(chosen), *key])
    question = {"role": "user", "content": "What is the capital of France?"}
    body = json.dumps({"model": "default", "temperature": 0, "messages": [question]})
    key = ["-H", "Authorization: Bearer KEY"] if chosen.api_key else []
    request = ["-H", "Content-Type: application/json", *key, "-d", body]
    return shlex.join(["curl", f"{_url(chosen)}/v1/chat/completions", *request])


def _stop(number: int, _frame: FrameType | None) -> None:
    # make passes on a SIGTERM that was sent to its whole group, so one can come twice.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise _Stopped(number)


def _drain(server: LoggedProcess) -> None:
    try:
        server.popen.terminate()
        say("Stopping once the running requests are answered")
        server.popen.wait()
    except _Stopped:
        pass


def _wait_until_ready(server: LoggedProcess, chosen: Namespace) -> bool:
    stages = dict(_STAGES)
    while not server.has_crashed():
        output = server.output()
        for pattern in [pattern for pattern in stages if re.search(pattern, output)]:
            say(stages.pop(pattern))
        # --log-level can hide the line, and TLS the route.
        if _READY in output or _is_healthy(chosen):
            return True
        time.sleep(_POLL_SECONDS)
    return False


def _host(chosen: Namespace) -> str:
    return {"0.0.0.0": HOST, "::": "::1"}.get(chosen.host, str(chosen.host))


def _url(chosen: Namespace) -> str:
    scheme, host = "https" if chosen.ssl_certfile else "http", _host(chosen)
    return f"{scheme}://{f'[{host}]' if ':' in host else host}:{chosen.port}"


def _is_healthy(chosen: Namespace) -> bool:
    connection = http.client.HTTPConnection(_host(chosen), chosen.port, _HEALTH_SECONDS)
    try:
        with closing(connection):
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
    except (OSError, http.client.HTTPException):
        return False


def _explain(server: LoggedProcess, log: Path, was_ready: bool) -> None:
    what, cause = ("stopped", None) if was_ready else ("did not start", server.refusal())
    if not cause:
        print(last_lines(server.output()), file=sys.stderr)
        cause = server.last_error() or "Its last lines are above."
    print(f"Error: The server {what}. {cause}\nThe log is {shown(log)}", file=sys.stderr)


if __name__ == "__main__":
    sys.exit(serve(Path(sys.argv[1]), sys.argv[2:]))

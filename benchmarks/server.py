"""The process of a server under test."""

import asyncio
import os
from pathlib import Path

from benchmarks.client import ADMIN_KEY
from benchmarks.specs import ServerSpec
from scale_seq.serving.local import HOST, LOOPBACK, free_port
from scale_seq.serving.process import LoggedProcess

LOOPBACK_ENV = LOOPBACK | {"SGLANG_ADMIN_API_KEY": ADMIN_KEY, "PYTHONUNBUFFERED": "1"}

_POLL_SECONDS = 0.1


class ServerProcess(LoggedProcess):
    """Leaves no server on the GPU, however the benchmark ends."""

    def __init__(self, spec: ServerSpec, model: Path, log: Path) -> None:
        port = free_port()
        self.url = f"http://{HOST}:{port}"
        with log.open("a") as output:
            output.write(f"\n===== {spec.name}, n={spec.streams} =====\n")
        place = ["--model-path", str(model), "--host", HOST, "--port", str(port)]
        environment = os.environ | LOOPBACK_ENV | spec.env
        command = [*spec.program, *place, *spec.flags]
        super().__init__(command, environment, log, dies_with_thread=True)

    async def wait_for_crash(self) -> None:
        while not self.has_crashed():
            await asyncio.sleep(_POLL_SECONDS)

"""The real `sglang-router`, started by the commands in docs/deployment.md, on loopback."""

import os
import re
import shlex
import sys
import time
from contextlib import suppress
from pathlib import Path

import requests

from scale_seq.serving.process import LoggedProcess
from support.server import HOST, Server, free_port

PAGE = Path(__file__).parents[2] / "docs/deployment.md"
START_SECONDS = 120


def documented(word):
    """Of the one block with `word`: each server's flags but its address, and the router's words."""
    blocks = re.findall(r"```sh\n(.*?)```", PAGE.read_text(), re.DOTALL)
    (block,) = (block for block in blocks if word in block)
    *servers, router = block.replace("\\\n", " ").splitlines()
    known = r"^python -m sglang.launch_server --model-path MODEL|--(host|port) \S+"
    python, *words = shlex.split(router)
    assert python == "python"
    return [re.sub(known, "", server).strip() for server in servers], words


class Router(Server):
    """Takes requests as a server does. `servers` are the docs' HOST1, HOST2 and so on."""

    def __init__(self, words, servers, work_dir):
        self.servers, self.model, self.port = servers, servers[0].model, free_port()
        self.url, self.headers = f"http://{HOST}:{self.port}", {}
        places = {f"http://HOST{i}:30000": server.url for i, server in enumerate(servers, 1)}
        places["8998"] = str(getattr(servers[0], "bootstrap_port", ""))
        command = [sys.executable, *(places.get(word, word) for word in words)]
        assert not any("HOST" in word for word in command[1:]), command
        command += ["--host", HOST, "--port", str(self.port)]
        command += ["--prometheus-host", HOST, "--prometheus-port", str(free_port())]
        self.log_file = Path(work_dir) / f"router-{self.port}.log"
        environment = {**os.environ, "HF_HUB_OFFLINE": "1", "NO_PROXY": HOST}
        self._launched = LoggedProcess(command, environment, self.log_file)

    def wait(self):
        return self.wait_for(self.servers)

    def wait_for(self, servers):
        """Until the router holds exactly these for healthy."""
        deadline = time.monotonic() + START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(requests.ConnectionError):
                workers = self.get("/workers").json()["workers"]
                if {w["url"] for w in workers if w["is_healthy"]} == {s.url for s in servers}:
                    return self
            time.sleep(0.2)
        raise RuntimeError(f"the router lacks its servers:\n{self.log[-5000:]}")

"""The server that answers the prompts, and saves its states. Each rank has one."""

from __future__ import annotations

import os
import sys
import uuid
from typing import Any

import aiohttp

from scale_seq.drafts.options import Options
from scale_seq.drafts.ranks import LAUNCHER_VARIABLES, Ranks
from scale_seq.drafts.samples import MOST_NEW_TOKENS, MOST_PROMPT_TOKENS
from scale_seq.drafts.target import Target
from scale_seq.drafts.work import Work
from scale_seq.errors import ToolError
from scale_seq.serving.local import HOST, LOOPBACK, free_port, meeting_in
from scale_seq.serving.process import LoggedProcess
from sglang.srt.scale_seq.states import settings

_GRAPH_ROWS, _NUM_GRAPHS = 2048, 8
_CPU_FLAGS = "--device cpu --max-total-tokens 16384 --max-running-requests 32"


class Server:
    def __init__(
        self, options: Options, ranks: Ranks, target: Target, work: Work, layers: list[int]
    ) -> None:
        self._port, self._log = free_port(), work.folder / f"server-{ranks.rank}.log"
        self._meeting = work.folder / f".{uuid.uuid4().hex}.partial"
        self.context = min(
            MOST_PROMPT_TOKENS + MOST_NEW_TOKENS, target.config.max_position_embeddings
        )
        flags = f"--host {HOST} --port {self._port} --context-length {self.context} "
        flags += "--skip-tokenizer-init --skip-server-warmup --log-level-http warning "
        flags += "--schedule-conservativeness 0.5 "  # most answers end well before their limit
        flags += _gpu_flags(ranks, target) if ranks.on_gpu else _CPU_FLAGS
        cores = max(len(os.sched_getaffinity(0)) // ranks.on_this_host - 1, 1)
        environment = {
            "OMP_NUM_THREADS": "1" if ranks.on_gpu else str(cores),
            "SGLANG_SCALE_SEQ_CASCADE": "off",  # the prompts share little
            **{k: v for k, v in os.environ.items() if not k.startswith(LAUNCHER_VARIABLES)},
            **LOOPBACK,
            **meeting_in(self._meeting),
            settings.FOLDER: str(work.states),
            settings.LAYERS: ",".join(map(str, [*layers, target.config.num_hidden_layers])),
        }
        model = ["--model-path", str(target.source.folder)]
        command = [sys.executable, "-m", "sglang.launch_server", *model, *flags.split()]
        self._process = LoggedProcess(
            [*command, *options.server_flags], environment, self._log, dies_with_thread=True
        )

    async def call(self, session: aiohttp.ClientSession, route: str, body: Any = None) -> Any:
        method, url = "GET" if body is None else "POST", f"http://{HOST}:{self._port}{route}"
        async with session.request(method, url, json=body) as response:
            if not response.ok:
                reason = (await response.text())[:300]
                raise ToolError(f"The server refused {route} ({reason}). See {self._log}.")
            return await response.json(content_type=None)

    def raise_if_dead(self) -> None:
        if self._process.has_crashed():
            cause = self._process.refusal() or self._process.last_error() or "It was killed."
            raise ToolError(f"The server stopped. {cause}\nIts log is {self._log}")

    def stop(self) -> None:
        self._process.kill()
        self._meeting.unlink(missing_ok=True)


def _gpu_flags(ranks: Ranks, target: Target) -> str:
    """Few graphs, since the batch is always large and the start counts against the budget."""
    step = max(_GRAPH_ROWS // target.config.num_streams // _NUM_GRAPHS, 1)
    sizes = " ".join(str(step * count) for count in range(1, _NUM_GRAPHS + 1))
    return (
        f"--base-gpu-id {ranks.local_rank} --max-running-requests {step * _NUM_GRAPHS} "
        f"--cuda-graph-bs-decode {sizes} --cuda-graph-backend-prefill disabled "
        "--scheduler-recv-interval 16"  # or a small prefill would follow every step
    )

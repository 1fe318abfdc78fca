"""A real `sglang.launch_server` on loopback, from whichever sglang is importable."""

import contextlib
import functools
import importlib.util
import os
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import requests

from scale_seq.serving.local import CPU_ENGINE, HOST, LOOPBACK, free_port, meeting_in
from scale_seq.serving.process import LoggedProcess
from support.warm_start import WarmProcess

START_SECONDS = 420
REQUEST_SECONDS = 240
# Run as text, so that this folder's modules do not shadow any of the server's.
QUICK_LAUNCH = ["-c", (Path(__file__).parent / "quick_launch.py").read_text()]
# Newer releases update weights and profile only for whoever has the server's key.
ADMIN = {"SGLANG_ADMIN_API_KEY": "test-key"}


@functools.cache
def unused_models():
    """Importing sglang's other models is a third of a start."""
    folder = Path(importlib.util.find_spec("sglang").origin).parent / "srt/models"
    kept = {"qwen3_scale_seq", "qwen3", "llama"}
    return ",".join(sorted({file.stem for file in folder.glob("*.py")} - kept))


@dataclass
class Completion:
    """An answer of /generate. `logprobs` are those of the last tokens of `ids`."""

    prompt: list
    output: list
    logprobs: list
    meta: dict

    @classmethod
    def parse(cls, prompt, answer):
        meta = answer["meta_info"]
        outputs = meta.get("output_token_logprobs") or []
        scored = (meta.get("input_token_logprobs") or [])[1:] + outputs  # the first has none
        output = [entry[1] for entry in outputs] if scored else answer.get("output_ids") or []
        completion = cls(prompt, output, [entry[0] for entry in scored], meta)
        assert [entry[1] for entry in scored] == completion.ids[len(completion.ids) - len(scored) :]
        return completion

    @property
    def ids(self):
        return self.prompt + self.output


def generate_body(prompt, new_tokens, score_from=0, **fields):
    """A greedy request. The prompt is scored after `score_from`, and only reused up to there."""
    return {
        "input_ids": prompt,
        "sampling_params": {"max_new_tokens": new_tokens, "temperature": 0, "ignore_eos": True},
        "return_logprob": True,
        "logprob_start_len": score_from,
        **fields,
    }


class Server:
    """Starts at once. `wait` returns when it serves, so that several can start side by side."""

    def __init__(
        self, model, work_dir, flags="", *, device="cpu", env=None, quick=True, network=None
    ):
        self.model, self.device, self.port = Path(model), device, free_port()
        self.url = f"http://{HOST}:{self.port}"
        key = (env or {}).get("SGLANG_ADMIN_API_KEY")
        self.headers = {"Authorization": f"Bearer {key}"} if key else {}
        work_dir = Path(work_dir)
        work_dir.mkdir(parents=True, exist_ok=True)
        self.log_file = work_dir / f"server-{self.port}.log"
        environment = {**os.environ, **LOOPBACK, "OMP_NUM_THREADS": "1"}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        environment["SGLANG_DISABLED_MODEL_ARCHS"] = unused_models()
        usual = f"--host {HOST} --port {self.port} --enable-metrics --skip-server-warmup"
        usual += " --sleep-on-idle"  # or each waiting server would keep a core busy
        if device == "cpu":
            environment |= CPU_ENGINE
            usual += " --device cpu --max-total-tokens 4096"
        elif re.search("--enable-memory-saver|--[tpd]p-size|--base-gpu-id", flags):
            quick = False  # a fork preloads no library, and knows only the first card
        in_pytest = "PYTEST_CURRENT_TEST" in os.environ
        is_warm = quick and not network and in_pytest and WarmProcess.serves(device)
        if is_warm:
            environment = WarmProcess.prepare(environment)
        if "--dp-size" not in flags:
            environment |= meeting_in(work_dir / f"rendezvous-{self.port}")
        program = QUICK_LAUNCH if quick else ["-m", "sglang.launch_server"]
        command = [sys.executable, *program, "--model-path", str(model)]
        command += [*usual.split(), *flags.split()]
        if network:
            network.open_door((HOST, self.port))
            command = [*network.enter, *command]
        kind = WarmProcess if is_warm else LoggedProcess
        self._launch = functools.partial(
            kind, command, environment | dict(env or {}), self.log_file
        )
        self._launched = self._launch()

    def __enter__(self):
        try:
            return self.wait()
        except BaseException:
            self.stop()
            raise

    def __exit__(self, *_):
        self.stop()

    @property
    def process(self):
        return self._launched.popen

    @property
    def log(self):
        return self._launched.output()

    def wait(self, retries=2):
        deadline = time.monotonic() + START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(requests.ConnectionError):
                if self.get("/model_info").ok:
                    return self
            time.sleep(0.2)
        # sglang picks its replicas' ports long before they bind, and a client may take one.
        if retries and "name: EADDRINUSE" in self.log:
            self.stop()
            self._launched = self._launch()
            return self.wait(retries - 1)
        raise RuntimeError(f"the server is not up:\n{self.log[-5000:]}")

    def stop(self):
        self._launched.kill()

    def get(self, route):
        return requests.get(self.url + route, headers=self.headers, timeout=REQUEST_SECONDS)

    def post(self, route, body=None, **options):
        options.setdefault("headers", self.headers)
        try:
            return requests.post(self.url + route, json=body, timeout=REQUEST_SECONDS, **options)
        except requests.RequestException as error:
            raise RuntimeError(f"the server did not answer:\n{self.log[-5000:]}") from error

    def generate(self, prompt, new_tokens, score_from=0, **fields):
        response = self.post("/generate", generate_body(prompt, new_tokens, score_from, **fields))
        assert response.ok, response.text
        return Completion.parse(prompt, response.json())

    def generate_batch(self, prompts, new_tokens, score_from=0, **fields):
        """One HTTP request, so that the prompts reach the scheduler together."""
        response = self.post("/generate", generate_body(prompts, new_tokens, score_from, **fields))
        assert response.ok, response.text
        return [Completion.parse(*pair) for pair in zip(prompts, response.json(), strict=True)]

    def generate_at_once(self, prompts, new_tokens, score_from=0, **fields):
        """One connection a prompt."""
        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(
                pool.map(lambda p: self.generate(p, new_tokens, score_from, **fields), prompts)
            )

    def flush(self):
        response = self.post("/flush_cache?timeout=30")
        assert response.ok, response.text

    def flushes_within(self, seconds):
        """A flush is declined until the server is idle. Each try wakes a sleeping scheduler."""
        deadline = time.monotonic() + seconds
        while not (reply := self.post("/flush_cache")).ok and time.monotonic() < deadline:
            time.sleep(0.05)
        return reply.ok

    def assert_idle(self):
        """Free + cached slots come back to the whole pool: sglang counts the rest as used."""
        deadline = time.monotonic() + 30
        while True:
            loads = self.get("/v1/loads").json()["loads"]
            fields = ("num_running_reqs", "num_waiting_reqs", "num_used_tokens")
            if loads and not any(load[field] for load in loads for field in fields):
                return
            assert time.monotonic() < deadline, f"slots are still held: {loads}"
            time.sleep(0.05)

    def metric(self, name, label=""):
        """The sum over the series whose labels contain `label`."""
        pattern = rf"^sglang:{name}{{.*{label}.*}} (\S+)$"
        # 1.0.1 answers 503 until its renderer has started, and prometheus_client fails on a file
        # that another process has only just made.
        for _ in range(10):
            if (response := self.get("/metrics")).ok:
                break
        response.raise_for_status()
        return sum(map(float, re.findall(pattern, response.text, re.MULTILINE)))

    def graph_replays(self):
        """Of decode graphs, and of prefill graphs."""
        modes = ("decode_cuda_graph", "prefill_cuda_graph")
        return [self.metric("cuda_graph_passes_total", mode) for mode in modes]

    @functools.cached_property
    def info(self):
        return self.get("/server_info").json()

    @property
    def pool_tokens(self):
        return self.info["max_total_num_tokens"]

    @property
    def longest_prompt(self):
        return int(re.search(r"prompts of up to (\d+) tokens", self.log)[1])

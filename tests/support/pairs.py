"""A prefill and a decode server, paired as sglang's router pairs them.

Mooncake listens on every interface and lets any peer write to the KV pool, so these servers run in
a network namespace that has only loopback. Tests start them through the `pair_servers` fixture.
"""

import contextlib
import importlib.util
import random
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.network import UNSHARE, PrivateNetwork
from support.parity import assert_matches, random_prompt
from support.server import HOST, Completion, Server, free_port, generate_body


def _skip_unless_possible():
    if not importlib.util.find_spec("mooncake"):
        pytest.skip("mooncake-transfer-engine is not installed")
    engine = subprocess.run(
        [sys.executable, "-c", "import mooncake.engine"],
        capture_output=True,
        text=True,
        check=False,
    )
    if "libibverbs" in engine.stderr:
        pytest.skip("mooncake needs libibverbs, even over TCP: install libibverbs1")
    if not all(map(shutil.which, ("unshare", "nsenter"))) or subprocess.call([*UNSHARE, "true"]):
        pytest.skip("this host allows no network namespace, and mooncake listens on all interfaces")


class PairServers(contextlib.ExitStack):
    """Servers that can reach only each other. They start at once, and `Pair` waits for them."""

    def __init__(self, folder):
        super().__init__()
        _skip_unless_possible()
        self._folder, self._network = folder, PrivateNetwork()
        self.callback(self._network.close)

    def prefill(self, model, flags, **options):
        port = free_port()
        flags += f" --disaggregation-mode prefill --disaggregation-bootstrap-port {port}"
        flags += " --disaggregation-transfer-backend mooncake_tcp"
        if options.get("device", "cpu") == "cpu":
            flags += " --disable-overlap-schedule"
        server = self._start(model, flags, **options)
        server.bootstrap_port = port
        return server

    def decode(self, model, flags, env=None, **options):
        """It names the same backend and transport in the other way."""
        flags += " --disaggregation-mode decode --disaggregation-transfer-backend mooncake"
        env = {"MOONCAKE_PROTOCOL": "tcp", "MC_FORCE_TCP": "1", **(env or {})}
        return self._start(model, flags, env=env, **options)

    def _start(self, model, flags, **options):
        server = Server(model, self._folder, flags, network=self._network, **options)
        self.callback(server.stop)
        return server


class Pair:
    def __init__(self, prefill, decode):
        self.prefill, self.decode = prefill.wait(), decode.wait()

    def body(self, prompt, new_tokens, score_from=0):
        return generate_body(
            prompt,
            new_tokens,
            score_from,
            bootstrap_host=HOST,
            bootstrap_port=self.prefill.bootstrap_port,
            bootstrap_room=random.getrandbits(62),
        )

    def generate(self, prompt, new_tokens, score_from=0, **fields):
        """The prompt's scores come from the prefill server, the output from the decode server."""
        body = self.body(prompt, new_tokens, score_from) | fields
        with ThreadPoolExecutor(1) as pool:
            pending = pool.submit(self.prefill.post, "/generate", body)
            decoded = self.decode.post("/generate", body)
            assert decoded.ok, decoded.text
            assert pending.result().ok, pending.result().text
        answer, prefilled = decoded.json(), pending.result().json()["meta_info"]
        for field in ("input_token_logprobs", "cached_tokens"):
            answer["meta_info"][field] = prefilled.get(field)
        completion = Completion.parse(prompt, answer)
        assert len(completion.output) == new_tokens
        return completion

    def generate_at_once(self, prompts, new_tokens):
        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(pool.map(lambda prompt: self.generate(prompt, new_tokens), prompts))

    def check(self, reference, tolerance):
        """Prompts around a page and a chunk, then a prefix that the prefill server has cached."""
        rng, page, chunk = (
            random.Random(0),
            *map(self.prefill.info.get, ("page_size", "chunked_prefill_size")),
        )
        prompts = [random_prompt(rng, size) for size in (2, page, page + 1, chunk, 2 * chunk + 5)]
        completions = self.generate_at_once(prompts, 10)
        again = self.generate(prompts[-1] + random_prompt(rng, 9), 10, score_from=-1)
        assert again.meta["cached_tokens"] >= 2 * chunk
        assert_matches(reference, [*completions, again], tolerance)
        assert self.decode.metric("realtime_tokens_total", 'mode="prefill_compute"') == 0
        self.prefill.assert_idle()
        self.decode.assert_idle()

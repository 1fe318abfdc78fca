"""The host cache lets the server come to rest, whatever becomes of its requests."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.checkpoints import write_checkpoint
from support.in_flight import Running, slowed, wait_until_queued
from support.parity import FLOAT32, assert_matches, random_prompt
from support.reference import Reference
from support.server import ADMIN, Server, generate_body
from support.stored_pages import ON_CPU

PAGE, POOL = 16, 256
# Beside a request that decodes, a chunk has no room for a page.
FLAGS = (
    f"--enable-hierarchical-cache --hicache-ratio 8 --max-total-tokens {POOL} --page-size {PAGE} "
    f"--chunked-prefill-size {PAGE} --enable-mixed-chunk"
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("host")
    with Server(write_checkpoint(folder / "model", 2), folder, FLAGS, env=ADMIN | ON_CPU) as server:
        yield server


@pytest.mark.parametrize("mode", [None, "retract"], ids=["running", "paused"])
def test_a_request_that_is_aborted_while_its_prefix_waits_to_be_loaded(server, rng, mode):
    prefix = random_prompt(rng, 3 * PAGE)
    for prompt in (prefix, *(random_prompt(rng, POOL // 2) for _ in range(3))):
        server.generate(prompt, 1, -1)
    body = generate_body(prefix + random_prompt(rng, 2 * PAGE), 1, -1)
    with slowed(server), ThreadPoolExecutor() as users:
        running = Running(server, [1, 2, 3], 100)
        waiting = users.submit(server.post, "/generate", body)
        wait_until_queued(server)
        time.sleep(0.5)
        if mode:
            assert server.post("/pause_generation", {"mode": mode}).ok
        assert server.post("/abort_request", {"abort_all": True}).ok
        waiting.result(), running.result()
    has_flushed = server.flushes_within(10)
    assert server.post("/continue_generation", {}).ok
    assert has_flushed
    assert_matches(Reference(server.model), [server.generate(prefix, 3)], FLOAT32)

"""A streaming session holds slots while it is idle. A request that needs them waits for them."""

import random
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from support.checkpoints import write_checkpoint
from support.parity import FLOAT32, assert_matches, random_prompt
from support.reference import Reference
from support.server import Completion, Server, generate_body

POOL, HELD = 192, 120
# Admission reserves 4,096 tokens of an output at most. This scales that down to the pool.
SHORT_RESERVE = {"SGLANG_CLIP_MAX_NEW_TOKENS_ESTIMATION": "8"}


@pytest.fixture(
    scope="module", params=["", pytest.param("--disable-radix-cache", marks=pytest.mark.slow)]
)
def server(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("held")
    flags = f"--enable-streaming-session --max-total-tokens {POOL} --chunked-prefill-size 64"
    flags += f" {request.param}"
    with Server(write_checkpoint(folder / "model", 2), folder, flags, env=SHORT_RESERVE) as server:
        yield server


def open_session(server):
    return server.post("/open_session", {"capacity_of_str_len": 1000, "streaming": True}).json()


@pytest.mark.parametrize(("length", "new_tokens"), [(100, 4), (40, 50)], ids=["prompt", "output"])
def test_a_request_goes_on_once_the_session_closes(server, length, new_tokens):
    rng = random.Random(length)
    session = open_session(server)
    server.generate(random_prompt(rng, HELD), 1, -1, session_params={"id": session})
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(server.generate, random_prompt(rng, length), new_tokens)
        waited = not wait([answer], timeout=3).done
        assert server.post("/close_session", {"session_id": session}).ok
        completion = answer.result()
    assert waited and len(completion.output) == new_tokens
    assert_matches(Reference(server.model), [completion], FLOAT32)
    server.assert_idle()


def test_a_later_turn_is_longer_than_a_chunk(server):
    rng, session = random.Random(0), {"id": open_session(server)}
    first = server.generate(random_prompt(rng, 21), 5, -1, session_params=session)
    text = random_prompt(rng, 100)
    response = server.post("/generate", generate_body(text, 5, -1, session_params=session))
    second = Completion.parse(first.ids + text, response.json())
    assert server.post("/close_session", {"session_id": session["id"]}).ok
    assert second.meta["cached_tokens"] >= len(first.prompt)
    assert_matches(Reference(server.model), [first, second], FLOAT32)
    server.assert_idle()

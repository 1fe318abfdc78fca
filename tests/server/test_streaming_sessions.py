"""A streaming session holds slots while it is idle. A request that needs them waits for them."""

import random
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from support.checkpoints import write_checkpoint
from support.parity import FLOAT32, assert_matches, random_prompt
from support.reference import Reference
from support.server import Server
from support.sessions import close_session, open_session, turn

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


@pytest.mark.parametrize(("length", "new_tokens"), [(100, 4), (40, 50)], ids=["prompt", "output"])
def test_a_request_goes_on_once_the_session_closes(server, length, new_tokens):
    rng = random.Random(length)
    session = open_session(server, streaming=True)
    turn(server, [], random_prompt(rng, HELD), 1, id=session)
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(server.generate, random_prompt(rng, length), new_tokens)
        waited = not wait([answer], timeout=3).done
        close_session(server, session)
        completion = answer.result()
    assert waited and len(completion.output) == new_tokens
    assert_matches(Reference(server.model), [completion], FLOAT32)
    server.assert_idle()


def test_a_later_turn_is_longer_than_a_chunk(server):
    rng, session = random.Random(0), open_session(server, streaming=True)
    first = turn(server, [], random_prompt(rng, 21), id=session)
    second = turn(server, first.ids, random_prompt(rng, 100), id=session)
    close_session(server, session)
    assert second.meta["cached_tokens"] >= len(first.prompt)
    assert_matches(Reference(server.model), [first, second], FLOAT32)
    server.assert_idle()


def test_a_turn_waits_for_another_session_and_keeps_its_history(server):
    rng = random.Random(1)
    other, own = (open_session(server, streaming=True) for _ in range(2))
    turn(server, [], random_prompt(rng, HELD), 1, id=other)
    turns = [turn(server, [], random_prompt(rng, 21), id=own)]
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(turn, server, turns[-1].ids, random_prompt(rng, 14), 50, id=own)
        waited = not wait([answer], timeout=3).done
        close_session(server, other)
        turns.append(answer.result())
    turns.append(turn(server, turns[-1].ids, random_prompt(rng, 3), id=own))
    close_session(server, own)
    assert waited and [len(c.output) for c in turns] == [5, 50, 5]
    assert_matches(Reference(server.model), turns, FLOAT32)
    server.assert_idle()

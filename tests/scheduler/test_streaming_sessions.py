"""A turn is answered rightly, waits, or is refused without a trace.

A streaming session holds slots while it is idle, and for a while a request waits for them.
"""

import random
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from support.checkpoints import write_checkpoint
from support.in_flight import Running, slowed, wait_until_queued
from support.parity import FLOAT32, assert_matches, random_prompt
from support.reference import Reference
from support.server import ADMIN, Completion, Server, generate_body
from support.sessions import Chat, close_session, open_session, refusal, turn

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
    model = write_checkpoint(folder / "model", 2)
    with Server(model, folder, flags, env=SHORT_RESERVE | ADMIN) as server:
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


both_kinds = pytest.mark.parametrize("streaming", [False, True], ids=["plain", "streaming"])


@both_kinds
def test_turns_that_overlap_a_running_one_are_refused(server, streaming):
    chat = Chat(server, streaming)
    chat.say(21)
    with slowed(server):
        running = chat.start(6, 40)
        for _ in range(3):
            text = refusal(server, [1, 2, 3], id=chat.id, rid=running.rid)
            assert "wait for its answer" in text
    chat.turns.append(running.result())
    chat.say(4)
    chat.check()


@both_kinds
def test_a_turn_is_scored_from_logprob_start_len(server, streaming):
    chat = Chat(server, streaming)
    for start in (0, 3, 30, 51, 0):  # 51 lies in the new tokens, and the last takes two chunks
        completion = chat.say(10, logprob_start_len=start)
        assert len(completion.logprobs) == len(completion.ids) - start - 1
    chat.say(3)
    chat.check()


@both_kinds
def test_a_refused_turn_leaves_no_trace(server, streaming):
    chat = Chat(server, streaming)
    cases = [
        ("length", {"new_ids": [1] * (server.longest_prompt + 1)}),
        ("logprob_start_len", {"fields": {"logprob_start_len": 150}}),
        ("", {"sampling": {"regex": "("}}),
        ("nobody", {"rid": "nobody"}),
        ("lacks the id", {"id": None, "rid": "a"}),
        ("true or false", {"drop_previous_output": "no"}),
    ]
    if streaming:
        cases += [
            ("one prompt with n 1", {"sampling": {"n": 2}}),
            ("one prompt with n 1", {"new_ids": [[1, 2], [3, 4]]}),
            ("offset", {"offset": 2}),
            ("drop_previous_output", {"drop_previous_output": True}),
        ]
    for _ in range(2):  # as the first turn, and as a later one
        for cause, case in cases:
            assert cause in refusal(server, **{"new_ids": [1, 2, 3], **chat.params, **case})
        chat.say(21)
        assert "length" in refusal(server, [1] * server.longest_prompt, **chat.params)
    chat.say(3)
    chat.check()


def test_a_refused_turn_is_no_parent_and_replaces_nothing(server):
    chat = Chat(server, streaming=False)
    chat.say(21)
    root, kept = chat.params, chat.say(4)
    for rid in ("new", kept.meta["id"]):
        refusal(server, [1, 2], fields={"rid": rid, "logprob_start_len": 150}, **root, replace=True)
    assert "replace the others" in refusal(server, [1], {"n": 2}, **root, replace=True)
    assert "no turn new" in refusal(server, [1], id=chat.id, rid="new")
    chat.say(3)
    chat.check()


def test_replace_removes_branches_that_share_a_rid(server):
    chat = Chat(server, streaming=False)
    first, root = chat.say(21), chat.params
    for _ in range(2):
        chat.say(2, rid="same")
    response = server.post("/generate", generate_body([4], 1, session_params=root | {"replace": 1}))
    if response.ok:
        assert response.json()["meta_info"]["prompt_tokens"] == len(first.ids) + 1
        assert "no turn same" in refusal(server, [1], **chat.params)
    else:  # newer releases have dropped it
        assert "replace is not supported" in response.text
    chat.check()


@both_kinds
def test_a_turn_that_is_aborted_in_the_queue(server, streaming):
    chat = Chat(server, streaming)
    first, new_ids = chat.say(21), random_prompt(chat.rng, 80)
    body = generate_body(new_ids, 5, -1, session_params=chat.params, rid="queued")
    with slowed(server), ThreadPoolExecutor(1) as pool:
        blocker = Running(server, random_prompt(chat.rng, 110), 50)
        queued = pool.submit(server.post, "/generate", body)
        wait_until_queued(server)
        server.post("/abort_request", {"rid": "queued"})
        assert queued.result().json()["meta_info"]["finish_reason"]["type"] == "abort"
        server.post("/abort_request", {"rid": blocker.rid})
    blocker.result()
    # A streaming session forgets an aborted turn. A plain one may go on from it.
    history = first.ids if streaming else first.ids + new_ids
    chat.turns.append(turn(server, history, [7, 8], id=chat.id, rid="queued"))
    chat.check()


@pytest.mark.parametrize("aborts", [False, True])
def test_a_retracted_turn_is_still_in_flight(server, aborts):
    chat = Chat(server, streaming=True)
    chat.say(21)
    with slowed(server):
        running = chat.start(6, 40)
        for _ in range(2):
            server.post("/pause_generation", {"mode": "retract"})
            server.post("/continue_generation", {})
            assert "active request" in refusal(server, [1, 2], id=chat.id)
        if aborts:
            server.post("/pause_generation", {"mode": "retract"})
            server.post("/abort_request", {"rid": running.rid})
            server.post("/continue_generation", {})
    completion = running.result()
    chat.turns += [] if aborts else [completion]
    chat.say(4)
    chat.check()


@both_kinds
def test_turns_without_output(server, streaming):
    chat = Chat(server, streaming)
    for new_tokens in (0, 0, 1, 0, 4):
        assert len(chat.say(16, new_tokens).output) == new_tokens
    chat.check()


def test_two_turns_that_need_each_other_s_slots(server):
    chats = [Chat(server, streaming=True) for _ in range(2)]
    for chat in chats:
        chat.say(70)

    def last_turn(chat):
        chat.say(60)
        close_session(server, chat.id)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(last_turn, chats))
    for chat in chats:
        chat.check()


def test_opening_and_closing(server):
    chat = Chat(server, streaming=True)
    for cause, fields in [("same id", {"session_id": chat.id}), ("timeout", {"timeout": -1})]:
        response = server.post("/open_session", {"capacity_of_str_len": 0, **fields})
        assert (response.status_code, cause in response.text) == (400, True)
    with slowed(server):
        running = chat.start(21, 20)
        close_session(server, chat.id)
        assert "closed" in refusal(server, [1], id=chat.id)
    chat.turns.append(running.result())
    chat.check()


@pytest.mark.slow
def test_an_abandoned_session_gives_way_and_keeps_its_history(server):
    chat = Chat(server, streaming=True)
    chat.say(HELD)
    other = server.generate(random_prompt(chat.rng, 100), 4)
    chat.say(4)
    chat.turns.append(other)
    chat.check()


@pytest.mark.slow
@pytest.mark.parametrize("truncate", ["", "--allow-auto-truncate"])
def test_a_session_that_fills_the_pool(tmp_path, truncate):
    flags = "--max-total-tokens 96 --page-size 16 --chunked-prefill-size 32"
    flags += f" --enable-streaming-session {truncate}"
    with Server(write_checkpoint(tmp_path / "model", 2), tmp_path, flags) as server:
        for streaming in (True, False):
            chat = Chat(server, streaming)
            first, root = chat.say(34, 4), chat.params
            new_ids = random_prompt(chat.rng, 27)  # one too many
            if truncate:
                body = generate_body(new_ids, 10, -1, session_params=root)
                answer = server.post("/generate", body).json()
                chat.turns.append(Completion.parse(first.ids + new_ids[:26], answer))
            else:
                assert "length" in refusal(server, new_ids, **root)
                chat.say(26, 10)
            assert len(chat.history) == 74
            assert "length" in refusal(server, [1], **chat.params)
            chat.check()

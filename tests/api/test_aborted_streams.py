"""A stream that is aborted while it waits to be prefilled again has each of its tokens once."""

import pytest

from support.in_flight import slowed
from support.replies import answer, close_to, live_events
from support.server import ADMIN, Server, generate_body
from support.talker import Talker

PROMPT = "Each token becomes several rows"
NEW_TOKENS = 200
OPENAI = {"model": "default", "temperature": 0, "max_tokens": NEW_TOKENS, "ignore_eos": True}

pytestmark = pytest.mark.short


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    return Talker(tmp_path_factory.mktemp("talker"), 2)


@pytest.fixture(scope="module", params=["", "--incremental-streaming-output"])
def server(request, talker, tmp_path_factory):
    folder = tmp_path_factory.mktemp("aborted")
    with Server(talker.folder, folder, request.param, env=ADMIN) as server:
        yield server


def retract_and_abort(server, route, body):
    """All events of the stream."""
    body = {"stream": True, "rid": route} | body
    with slowed(server), server.post(route, body, stream=True) as response:
        events = live_events(response)
        first = [next(events) for _ in range(4)]
        assert server.post("/pause_generation", {"mode": "retract"}).ok
        assert server.post("/abort_request", {"rid": body["rid"]}).ok
        assert server.post("/continue_generation", {}).ok
        return [*first, *events]


def test_generate(server, talker):
    body = generate_body(talker.encode(PROMPT), NEW_TOKENS, -1)
    events = retract_and_abort(server, "/generate", body)
    meta = events[-1]["meta_info"]
    assert meta["finish_reason"] == {"type": "abort", "message": "Abort in waiting queue"}
    parts = events if server.info["incremental_streaming_output"] else events[-1:]
    text = talker.greedy(PROMPT, meta["completion_tokens"])
    assert [token for part in parts for token in part["output_ids"]] == talker.encode(text)
    assert "".join(part["text"] for part in parts) == text
    scores = [entry[0] for part in parts for entry in part["meta_info"]["output_token_logprobs"]]
    assert scores == close_to(talker.score(PROMPT, text))


def test_completion(server, talker):
    body = OPENAI | {"prompt": PROMPT, "logprobs": 1}
    events = retract_and_abort(server, "/v1/completions", body)
    choices = [event["choices"][0] for event in events]
    assert choices[-1]["finish_reason"] == "abort"
    scores = [score for c in choices if c["logprobs"] for score in c["logprobs"]["token_logprobs"]]
    text = talker.greedy(PROMPT, len(scores))
    assert "".join(choice["text"] for choice in choices) == text
    assert scores == close_to(talker.score(PROMPT, text))


def test_chat(server, talker):
    messages = [{"role": "user", "content": PROMPT}]
    body = OPENAI | {"messages": messages, "stream_options": {"include_usage": True}}
    *events, last = retract_and_abort(server, "/v1/chat/completions", body)
    choices = [event["choices"][0] for event in events]
    assert choices[-1]["finish_reason"] == "abort"
    text = talker.greedy(talker.chat_prompt(messages), last["usage"]["completion_tokens"])
    assert "".join(choice["delta"].get("content") or "" for choice in choices) == text


def test_a_retry_under_the_same_id_starts_afresh(server, talker):
    prompt = talker.encode(PROMPT)
    retract_and_abort(server, "/generate", generate_body(prompt, NEW_TOKENS, -1, rid="retried"))
    server.assert_idle()
    reply = answer(server, "/generate", generate_body(prompt, 8, -1, rid="retried"))
    assert reply["text"] == talker.greedy(PROMPT, 8)

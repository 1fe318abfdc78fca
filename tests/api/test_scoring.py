"""A prompt is scored token by token, and no way of asking for zero tokens generates one."""

from contextlib import nullcontext

import pytest

from support.checkpoints import VOCAB_SIZE
from support.parity import FLOAT32, assert_matches
from support.replies import answer, assert_refused, close_to, events
from support.server import generate_body

PROMPT = "Rows 6"
MESSAGES = [{"role": "user", "content": "Why?"}]
GREEDY = {"model": "m", "temperature": 0}


@pytest.fixture(params=["idle", "busy"])
def load(request, traffic):
    """Alone, sglang samples nothing for such a request. In a shared batch it does."""
    return traffic if request.param == "busy" else nullcontext


@pytest.mark.parametrize("top", [0, 2])
@pytest.mark.parametrize("new_tokens", [0, 1])
def test_echo(server, talker, load, top, new_tokens):
    body = {"prompt": PROMPT, "echo": True, "logprobs": top, "max_tokens": new_tokens, **GREEDY}
    text = (PROMPT + talker.greedy(PROMPT, 1))[: len(PROMPT) + new_tokens]
    with load():
        replies = [answer(server, "/v1/completions", body)], events(server, "/v1/completions", body)
    for parts in replies:
        choices = [part["choices"][0] for part in parts]
        scores = [choice["logprobs"] for choice in choices if choice["logprobs"]]
        tokens, logprobs, tops = (
            [entry for part in scores for entry in part[key]]
            for key in ("tokens", "token_logprobs", "top_logprobs")
        )
        assert "".join(choice["text"] for choice in choices) == "".join(tokens) == text
        assert logprobs[0] is None
        assert logprobs[1:] == close_to(talker.score(text[0], text[1:]))
        assert len(tops) == (len(text) if top else 0)


@pytest.mark.parametrize(
    "sampling",
    [
        {},
        {"n": 2},
        {"regex": "ab"},
        {"stop_token_ids": list(range(VOCAB_SIZE))},
        {"stop_regex": "."},
    ],
    ids=lambda sampling: next(iter(sampling), "plain"),
)
def test_zero_tokens_with_top_logprobs(server, talker, load, sampling):
    prompt = talker.encode(PROMPT)
    body = generate_body([prompt], 0, top_logprobs_num=2)
    body["sampling_params"] = {"max_new_tokens": 0, "temperature": 0, **sampling}
    with load():
        replies = answer(server, "/generate", body) + events(server, "/generate", body)
    for reply in replies:
        meta = reply["meta_info"]
        assert (reply["text"], reply["output_ids"], meta["completion_tokens"]) == ("", [], 0)
        assert not meta["output_token_logprobs"] and not meta.get("output_top_logprobs")
        assert meta["finish_reason"]["type"] == "length"
        scores = [entry[0] for entry in meta["input_token_logprobs"][1:]]
        assert scores == close_to(talker.logprobs(prompt).tolist())


def test_zero_tokens_on_the_other_routes(server, load):
    with load():
        for limit in ("max_tokens", "max_completion_tokens"):
            body = {"messages": MESSAGES, limit: 0, "logprobs": True, "top_logprobs": 2, **GREEDY}
            reply = answer(server, "/v1/chat/completions", body)
            (choice,) = reply["choices"]
            assert not choice["message"]["content"] and not choice["logprobs"]["content"]
            assert reply["usage"]["completion_tokens"] == 0
            parts = events(server, "/v1/chat/completions", body)
            assert not any(part["choices"][0]["delta"].get("content") for part in parts)
        body = {"model": "m", "prompt": PROMPT, "stream": False, "options": {"num_predict": 0}}
        assert answer(server, "/api/generate", body)["response"] == ""
        body = {"model": str(server.model), "input": PROMPT, "max_output_tokens": 0}
        response = server.post("/v1/responses", body | {"temperature": 0})
    if response.ok:
        usage = response.json()["usage"]
        assert usage.get("output_tokens", usage.get("completion_tokens")) == 0
    else:
        assert_refused(response, "max_output_tokens")


def test_the_last_token_of_the_vocabulary_keeps_its_id(server, talker):
    completion = server.generate([1, VOCAB_SIZE - 1, 2], 1)
    assert [entry[1] for entry in completion.meta["input_token_logprobs"]] == completion.prompt
    assert_matches(talker, [completion], FLOAT32)

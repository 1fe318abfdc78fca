"""A mistake gets HTTP 400 that names its cause, and leaves no trace."""

import http.client
import json
import time

import pytest

from support.checkpoints import VOCAB_SIZE
from support.replies import assert_refused
from support.server import generate_body

CHAT = {"model": "m", "messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
COMPLETION = {"model": "m", "prompt": "a", "max_tokens": 1}
SCORE = {"query": "a", "items": ["b"]}

BAD_FIELDS = [
    ("input_ids", [1, VOCAB_SIZE]),
    ("input_ids", [-1]),
    ("input_ids", [[1], [VOCAB_SIZE]]),
    ("top_logprobs_num", VOCAB_SIZE + 1),
    ("top_logprobs_num", -1),
    ("token_ids_logprob", [VOCAB_SIZE]),
    ("logprob_start_len", -2),
    ("logprob_start_len", 9),
    ("custom_labels", {"team": "a"}),
    ("extra_key", ["a"]),
    ("session_params", {"name": "a"}),
    ("session_params", {"id": ["a"]}),
    ("session_params", {"id": "a", "offset": "1"}),
    ("session_params", {"id": "a", "replace": True}),
]
BAD_SAMPLING = [
    ("max_new_tokens", 2.5),
    ("min_new_tokens", 0.5),
    ("top_k", 2**40),
    ("stream_interval", 0),
    ("sampling_seed", 2**63),
    ("stop_token_ids", ["a"]),
    ("stop", [1]),
    ("repetition_penalty", 1e-60),
    ("logit_bias", {"1": 1e39}),
    ("json_schema", {"type": "object"}),
    ("custom_params", "a"),
    ("skip_special_tokens", "no"),
    ("is_normalized", True),
    ("beam_width", 2),
    ("n", "2"),
    ("temperature", "hot"),
    ("max_tokens", 5),  # the OpenAI routes' name
    ("stop_regex", "("),
    ("stop_regex", ["(?<=a+)b"]),  # it parses, but does not compile
    ("stop_regex", "(a+)+b"),  # the search would hold up every other request
    ("n", 10**9),
]


def test_a_bad_value_is_named(server):
    for field, value in BAD_FIELDS:
        assert_refused(server.post("/generate", generate_body([1, 2], 2, **{field: value})), field)
    for field, value in BAD_SAMPLING:
        body = generate_body([1, 2], 2, sampling_params={field: value})
        response = server.post("/generate", body)
        # Newer releases check types as they parse, and name only the value.
        assert_refused(response, "expected" if "expected" in response.text else field)
    for text in ("", ["a", ""]):
        assert_refused(server.post("/generate", {"text": text}), "empty")


MISTAKES = [
    ("/v1/score", {**SCORE, "label_token_ids": []}, "label_token_ids"),
    ("/v1/detokenize", {"tokens": [-1]}, "vocabulary"),
    ("/api/chat", {**CHAT, "messages": []}, "messages"),
    ("/v1/messages/count_tokens", {**CHAT, "messages": []}, "messages"),
    ("/v1/responses", {"input": []}, "input"),
    ("/vertex_generate", {"instances": [{"text": "a"}], "parameters": {"heat": 1}}, "heat"),
    ("/v1/completions", {**COMPLETION, "extra_key": ["a", "b"]}, "extra_key"),
    ("/configure_logging", {"log_requests": True, "log_requests_level": 9}, "log_requests_level"),
    ("/configure_logging", {"log_level": "loud"}, "log_level"),
    ("/stop_profile", {}, "not in progress"),
    ("/v1/completions", {**COMPLETION, "stop_regex": "("}, "stop_regex"),
    ("/v1/chat/completions", {**CHAT, "stop_regex": "(", "stream": True}, "stop_regex"),
]


@pytest.mark.parametrize(("route", "body", "word"), MISTAKES, ids=[row[0] for row in MISTAKES])
def test_a_mistake_on_another_route_is_named(server, route, body, word):
    assert_refused(server.post(route, body), word)


@pytest.mark.parametrize(
    "junk",
    ["json", ["a"], {"type": "a"}, {"type": "json_schema"}, {"type": "json_schema", "schema": 1}],
    ids=str,
)
def test_a_junk_response_format(server, junk):
    for route, body in (("/v1/chat/completions", CHAT), ("/v1/completions", COMPLETION)):
        response = server.post(route, {**body, "response_format": junk})
        assert_refused(response, "response format" if " format" in response.text else "_format")


@pytest.mark.parametrize(
    ("field", "item"),
    [
        ("sampling_params", {"max_new_tokens": 1}),
        ("return_logprob", True),
        ("logprob_start_len", 0),
        ("top_logprobs_num", 1),
        ("token_ids_logprob", [1]),
        ("return_hidden_states", True),
        ("rid", "a"),
    ],
)
def test_a_list_shorter_than_its_batch(server, field, item):
    assert_refused(server.post("/generate", {"text": ["a", "b"], field: [item]}), field)


def test_no_prompt_of_a_refused_batch_runs(server, talker):
    server.flush()
    first = "This prompt alone would be served."
    body = {"text": [first, "a" * 400], "sampling_params": {"max_new_tokens": 1}, "rid": ["a", "b"]}
    assert_refused(server.post("/generate", body), "Shorten it")
    server.generate([1], 2)  # queued after whatever the batch had sent
    assert server.generate(talker.encode(first), 1, -1, rid="a").meta["cached_tokens"] == 0


@pytest.mark.parametrize("prompt", [{}, {"input_ids": [1], "extra_key": ["a"]}])
def test_a_refused_stream_leaves_its_connection_open(server, prompt):
    """sglang cleans up 2 s after a stream, and a fault there would close the connection."""
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
    body = json.dumps({**prompt, "stream": True})
    connection.request("POST", "/generate", body, {"Content-Type": "application/json"})
    assert b"error" in connection.getresponse().read()
    time.sleep(2.5)
    connection.request("GET", "/model_info")
    assert connection.getresponse().status == 200

"""Past a limit a request gets a quick HTTP 400. Below it, it is served while others go on."""

import json
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from support.in_flight import slowed
from support.parity import FLOAT32, assert_matches, random_prompt
from support.replies import answer, events, live_events
from support.server import ADMIN, Completion, Server, generate_body

ONE = {"max_new_tokens": 1}
REFUSAL_SECONDS, GROWTH_BYTES = 1, 2**29


def sampled(**sampling):
    return {"text": "a", "sampling_params": ONE | sampling}


def nested(depth):
    return '{"type":"array","items":' * depth + "{}" + "}" * depth


def chat(content="a", **fields):
    return {"model": "m", "messages": [{"role": "user", "content": content}], **fields}


def schema_format(depth):
    return {
        "type": "json_schema",
        "json_schema": {"name": "s", "schema": json.loads(nested(depth))},
    }


CHAT, SCORED = "/v1/chat/completions", {"return_logprob": True, "logprob_start_len": 0}
# A route, the body, and a word of the refusal.
TOO_MUCH = {
    "samples": lambda: ("/generate", sampled(n=4096) | {"text": ["a"] * 1000}, "answers"),
    "n": lambda: ("/generate", sampled(n=65536) | {"text": ["a"] * 100}, "16,?384"),
    "chat n": lambda: (CHAT, chat(n=16385), "16,?384"),
    "prompts": lambda: ("/generate", sampled() | {"text": ["a"] * 20_000}, "answers"),
    "items": lambda: (
        "/v1/score",
        {"query": "a", "items": ["a"] * 20_000, "label_token_ids": [1]},
        "answers",
    ),
    "stop strings": lambda: ("/generate", sampled(stop=["ab"] * 100_000), "stop strings"),
    "stop ids": lambda: ("/generate", sampled(stop_token_ids=[1] * 100_000), "stop_token_ids"),
    "5 MB": lambda: ("/generate", {"text": "word " * 10**6}, "characters"),
    "50 MB": lambda: ("/v1/completions", {"model": "m", "prompt": "word " * 10**7}, "characters"),
    "5 MB of chat": lambda: (CHAT, chat("word " * 10**6), "characters"),
    "5 MB of messages": lambda: ("/v1/messages", chat("word " * 10**6, max_tokens=1), "characters"),
    "5 MB to count": lambda: ("/v1/tokenize", {"prompt": "word " * 10**6}, "characters"),
    "ids": lambda: ("/generate", {"input_ids": [1] * 5 * 10**6}, "commas"),
    "turns": lambda: (CHAT, chat() | {"messages": chat()["messages"] * 10_000}, "messages"),
    "logprobs": lambda: (
        "/generate",
        sampled(n=40) | SCORED | {"text": "a" * 400, "top_logprobs_num": 301},
        "log-probabilities",
    ),
    "schema": lambda: ("/generate", sampled(json_schema=nested(1000)), "nesting"),
    "chat's schema": lambda: (CHAT, chat(response_format=schema_format(200)), "nesting"),
    "regex": lambda: ("/generate", sampled(regex="(" * 999 + "a" + ")" * 999), "nesting"),
}


@pytest.fixture(scope="module")
def server(talker, tmp_path_factory):
    flags = f"--admin-api-key {ADMIN['SGLANG_ADMIN_API_KEY']}"
    with Server(talker.folder, tmp_path_factory.mktemp("limits"), flags, env=ADMIN) as server:
        server.generate([1], 1)
        yield server


def watched(server, send):
    """The reply. The server is stopped if it outgrows its cap, before it can take the host."""
    top = psutil.Process(server.process.pid)
    processes = [top, *top.children(recursive=True)]
    cap = sum(each.memory_info().rss for each in processes) + GROWTH_BYTES
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(send)
        while not reply.done():
            if sum(each.memory_info().rss for each in processes) > cap:
                server.stop()
            time.sleep(0.02)
    return reply.result()


@pytest.mark.short
@pytest.mark.parametrize("kind", TOO_MUCH)
def test_past_a_limit(server, kind):
    """The clock is the HTTP process's own, which a busy host does not advance."""
    route, body, word = TOO_MUCH[kind]()
    process = psutil.Process(server.process.pid)
    began = sum(process.cpu_times()[:2])
    response = watched(server, lambda: server.post(route, body))
    assert response.status_code == 400 and re.search(word, response.text), response.text[:500]
    assert sum(process.cpu_times()[:2]) - began < REFUSAL_SECONDS
    server.assert_idle()


def test_a_streamed_request_is_refused_before_its_headers(server):
    route, body, _ = TOO_MUCH["samples"]()
    assert server.post(route, body | {"stream": True}).status_code == 400


def test_a_large_batch_keeps_its_order(server, talker, rng):
    prompts = [random_prompt(rng, 3) for _ in range(600)]
    body = generate_body(prompts, 2)
    body["sampling_params"]["n"] = 2
    replies = answer(server, "/generate", body)
    assert len({reply["meta_info"]["id"] for reply in replies}) == 1200
    completions = [Completion.parse(prompts[i // 2], reply) for i, reply in enumerate(replies)]
    assert_matches(talker, completions[::37], FLOAT32)


@pytest.mark.short
def test_n_has_one_limit_on_every_release(server):
    choices = answer(server, CHAT, chat(n=4097, max_tokens=1))["choices"]
    assert [choice["index"] for choice in choices] == list(range(4097))


def test_a_large_batch_streams(server, talker):
    body = {"model": "m", "prompt": ["Why?", "How?"] * 150, "max_tokens": 3, "temperature": 0}
    texts = [""] * 300
    for event in events(server, "/v1/completions", body):
        texts[event["choices"][0]["index"]] += event["choices"][0]["text"]
    assert texts == [talker.greedy("Why?", 3), talker.greedy("How?", 3)] * 150


def test_a_long_text_is_tokenised_as_a_short_one(server, talker):
    text = "Some words. " * 4000
    assert answer(server, "/v1/tokenize", {"prompt": text})["tokens"] == talker.encode(text)
    length = len(talker.encode(talker.chat_prompt(chat(text)["messages"])))
    assert f"has {length} tokens" in server.post(CHAT, chat(text)).text


def test_others_go_on_while_a_large_batch_is_taken_in(server):
    """A stream gets tokens all the while, and a newcomer does not wait for the whole batch."""
    done, batch = threading.Event(), sampled() | {"text": ["Hello"] * 8192}
    with ThreadPoolExecutor(1) as pool:
        before = server.metric("num_requests_total")
        large = pool.submit(answer, server, "/generate", batch)
        large.add_done_callback(lambda _: done.set())
        while server.metric("num_requests_total") == before and not done.is_set():
            time.sleep(0.05)
        server.generate([1, 2], 2)
        assert not done.is_set()
        assert len(large.result()) == 8192


@pytest.mark.parametrize("ending", ["abort_all", "hang up"])
def test_a_large_batch_ends_when_it_is_told_to(server, ending):
    body = generate_body([[1, 2]] * 3000, 1000, -1, stream=True, return_logprob=False)
    with slowed(server), server.post("/generate", body, stream=True) as response:
        replies = live_events(response)
        next(replies)
        if ending == "abort_all":
            server.post("/abort_request", {"abort_all": True})
            reasons = [each["meta_info"]["finish_reason"] for each in replies]
            assert [reason["type"] for reason in reasons if reason] == ["abort"] * 3000
    server.assert_idle()


def test_the_docs_state_each_limit():
    from sglang.srt.scale_seq.requests import limits

    page = (Path(__file__).parents[2] / "docs/requests.md").read_text()
    for limit in (each for each in vars(limits).values() if isinstance(each, limits.Limit)):
        assert f"| {limit.what} | {limit.most:,} |" in page

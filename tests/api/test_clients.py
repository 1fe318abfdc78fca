"""The openai client and Prometheus see an ordinary model: everything is counted in tokens."""

import json
import random
import string
import time

import pytest

from support.parity import random_prompt
from support.replies import close_to, live_events
from support.server import ADMIN, Server
from support.talker import Talker

STREAMS, POOL = 4, 1024
EOS_IDS = [258, 290]  # neither is the tokenizer's, nor config.json's
PROMPT = "Each token becomes several rows, and only the last one"  # two chunks
MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
GREEDY = {"model": "default", "temperature": 0}
LETTER = {
    "type": "object",
    "properties": {"letter": {"type": "string", "enum": list(string.ascii_letters)}},
    "required": ["letter"],
    "additionalProperties": False,
}
TOOL = {"type": "function", "function": {"name": "pick", "parameters": LETTER, "strict": True}}


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    return Talker(tmp_path_factory.mktemp("talker"), STREAMS, EOS_IDS)


@pytest.fixture(scope="module")
def server(talker, tmp_path_factory):
    flags = (
        f"--max-total-tokens {POOL} --chunked-prefill-size 32 --enable-cache-report "
        "--tool-call-parser qwen --constrained-json-disable-any-whitespace "
        "--decode-log-interval 1"
    )
    with Server(talker.folder, tmp_path_factory.mktemp("clients"), flags, env=ADMIN) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    import openai

    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def counts(usage):
    assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens
    return usage.prompt_tokens, usage.completion_tokens


def test_completion(client, talker):
    answer = client.completions.create(prompt=PROMPT, max_tokens=12, logprobs=3, **GREEDY)
    (choice,) = answer.choices
    assert (choice.text, choice.finish_reason) == (talker.greedy(PROMPT, 12), "length")
    assert choice.logprobs.token_logprobs == close_to(talker.score(PROMPT, choice.text))
    likeliest = talker.distributions(talker.encode(PROMPT))[-1].topk(3).values.tolist()
    assert sorted(choice.logprobs.top_logprobs[0].values(), reverse=True) == close_to(likeliest)
    assert counts(answer.usage) == (len(PROMPT), 12)


def test_chat(client, talker):
    prompt = talker.chat_prompt(MESSAGES)
    for _ in range(2):
        answer = client.chat.completions.create(
            messages=MESSAGES, max_tokens=12, logprobs=True, **GREEDY
        )
        (choice,) = answer.choices
        assert choice.message.content == talker.greedy(prompt, 12)
        logprobs = [entry.logprob for entry in choice.logprobs.content]
        assert logprobs == close_to(talker.score(prompt, choice.message.content))
        assert counts(answer.usage) == (len(talker.encode(prompt)), 12)
    assert answer.usage.prompt_tokens_details.cached_tokens == answer.usage.prompt_tokens - 1


def test_streams(client, talker):
    options = {"max_tokens": 12, "stream": True, "stream_options": {"include_usage": True}}
    *parts, last = client.completions.create(prompt=PROMPT, **options, **GREEDY)
    assert len(parts) > 1
    assert "".join(part.choices[0].text for part in parts) == talker.greedy(PROMPT, 12)
    assert counts(last.usage) == (len(PROMPT), 12)

    prompt = talker.chat_prompt(MESSAGES)
    *parts, last = client.chat.completions.create(messages=MESSAGES, **options, **GREEDY)
    text = "".join(part.choices[0].delta.content or "" for part in parts)
    assert text == talker.greedy(prompt, 12)
    assert counts(last.usage) == (len(talker.encode(prompt)), 12)


def test_several_samples(client, talker):
    options = {"model": "default", "n": 3, "max_tokens": 10, "extra_body": {"top_k": 8}}
    answer = client.completions.create(prompt=PROMPT, logprobs=1, **options)
    assert len({choice.text for choice in answer.choices}) == 3
    for choice in answer.choices:
        assert choice.logprobs.token_logprobs == close_to(talker.score(PROMPT, choice.text))
    assert counts(answer.usage) == (len(PROMPT), 30)

    answer = client.chat.completions.create(messages=MESSAGES, logprobs=True, **options)
    assert len({choice.message.content for choice in answer.choices}) == 3
    for choice in answer.choices:
        expected = talker.score(talker.chat_prompt(MESSAGES), choice.message.content)
        assert [entry.logprob for entry in choice.logprobs.content] == close_to(expected)


def test_echo_scores_each_prompt_token_once(client, talker):
    text = PROMPT + talker.greedy(PROMPT, 1)
    for _ in range(2):  # the second time the prompt is cached
        answer = client.completions.create(
            prompt=PROMPT, echo=True, logprobs=1, max_tokens=1, **GREEDY
        )
        (choice,) = answer.choices
        assert choice.text == "".join(choice.logprobs.tokens) == text
        first, *rest = choice.logprobs.token_logprobs
        assert first is None
        assert rest == close_to(talker.score(text[0], text[1:]))
        assert counts(answer.usage) == (len(PROMPT), 1)


def test_scoring_without_output(client, talker):
    answer = client.completions.create(prompt=PROMPT, echo=True, logprobs=1, max_tokens=0, **GREEDY)
    (choice,) = answer.choices
    assert choice.text == "".join(choice.logprobs.tokens) == PROMPT
    assert choice.logprobs.token_logprobs[1:] == close_to(talker.score(PROMPT[0], PROMPT[1:]))
    assert counts(answer.usage) == (len(PROMPT), 0)


def test_stop_string(client, talker):
    text = talker.greedy(PROMPT, 20)
    end, stop = max((text.index(text[i : i + 2]), text[i : i + 2]) for i in range(15))
    assert end > 0
    answer = client.completions.create(prompt=PROMPT, max_tokens=20, stop=[stop], **GREEDY)
    assert (answer.choices[0].text, answer.choices[0].finish_reason) == (text[:end], "stop")
    assert answer.usage.completion_tokens == end + 2


@pytest.mark.parametrize("token", [*EOS_IDS, 291])
def test_stops_at_each_end_of_sequence_id_and_no_other(client, token):
    answer = client.chat.completions.create(
        messages=MESSAGES, max_tokens=4, logit_bias={str(token): 100}, **GREEDY
    )
    expected = ("stop", 1) if token in EOS_IDS else ("length", 4)
    assert (answer.choices[0].finish_reason, answer.usage.completion_tokens) == expected


def test_json_schema(client, talker):
    """The grammar leaves one choice, which the model makes as the reference does."""
    schema = {"type": "json_schema", "json_schema": {"name": "letter", "schema": LETTER}}
    answer = client.chat.completions.create(
        messages=MESSAGES, max_tokens=40, response_format=schema, **GREEDY
    )
    text = answer.choices[0].message.content
    before = talker.chat_prompt(MESSAGES) + text[: text.rindex('"') - 1]
    scores = talker.distributions(talker.encode(before))[-1, talker.encode(string.ascii_letters)]
    assert json.loads(text) == {"letter": string.ascii_letters[scores.argmax()]}


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "pick"}}])
def test_tool_call(client, choice):
    answer = client.chat.completions.create(
        messages=MESSAGES,
        tools=[TOOL],
        tool_choice=choice,
        parallel_tool_calls=False,
        max_tokens=150,
        **GREEDY,
    )
    call = answer.choices[0].message.tool_calls[0].function
    assert call.name == "pick"
    assert json.loads(call.arguments) in [{"letter": letter} for letter in string.ascii_letters]


def test_metrics_count_tokens(server):
    def totals():
        names = ("prompt_tokens_total", "generation_tokens_total", "cached_tokens_total")
        computed = server.metric("realtime_tokens_total", 'mode="prefill_compute"')
        return [*map(server.metric, names), computed]

    server.flush()
    before, prompt = totals(), random_prompt(random.Random(0), 50)
    for _ in range(2):
        server.generate(prompt, 7, score_from=-1)
    server.assert_idle()
    assert [now - then for now, then in zip(totals(), before, strict=True)] == [100, 14, 49, 51]


def test_metrics_report_the_pool(server):
    """One request is held in the middle of decoding, beside a cached prompt."""
    rng, layers, kv_width = random.Random(1), 2, 2 * 2 * 128
    server.flush()
    server.generate(random_prompt(rng, 100), 1)
    sampling = {"max_new_tokens": 600, "ignore_eos": True}
    body = {"input_ids": random_prompt(rng, 200), "sampling_params": sampling, "stream": True}
    with server.post("/generate", body, stream=True) as response:
        events = (event["meta_info"] for event in live_events(response))
        next(meta for meta in events if meta["completion_tokens"] >= 5)
        assert server.post("/pause_generation", {"mode": "in_place"}).ok
        try:
            time.sleep(1)  # the pause is not acknowledged by the scheduler
            names = ("kv_used_tokens", "kv_evictable_tokens", "kv_available_tokens", "token_usage")
            used, cached, free, usage = map(server.metric, names)
            total = server.metric("decode_sum_seq_lens")
        finally:
            server.post("/abort_request", {"abort_all": True})
            server.post("/continue_generation", {})
    assert used >= 204 and used == pytest.approx(total, abs=2)
    assert cached in (100, 101)  # the overlap scheduler may have fed the one output token back
    assert used + cached + free == POOL
    assert usage == pytest.approx(used / POOL, abs=0.01)
    assert server.metric("max_total_num_tokens") == POOL
    pool_gb = POOL * STREAMS * layers * kv_width * 4 / 2**30
    assert server.metric("kv_cache_memory_usage_gb") == pytest.approx(pool_gb, rel=0.01)
    server.assert_idle()

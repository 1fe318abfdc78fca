"""`input_embeds` as [tokens, n * hidden]: the forms that are served, and those that are not."""

import json

import pytest

from support import embeds, scenarios
from support.embeds import SoftClient
from support.parity import FLOAT32, assert_close, assert_matches, gap, random_prompt
from support.server import Completion

WIDTH = 4 * 128
TOKEN = [0.5] * WIDTH
RIGHT_SHAPE = f"send [tokens, {WIDTH}]"


@pytest.fixture
def client(server):
    return SoftClient(server)


@pytest.mark.parametrize("scenario", [scenarios.chunks, embeds.reuse])
def test_with_mixed_chunks(server, traffic, scenario, rng):
    client = SoftClient(server)
    server.flush()
    with traffic():
        completions = scenario(client, rng)
        unscored = client.send(
            client.embeds(prompt := random_prompt(rng, 50)), 1, return_logprob=False
        )
    sequel = client.generate(prompt, 3, score_from=-1)
    assert unscored.ok and sequel.meta["cached_tokens"] == 48
    assert_matches(client.reference, [*completions, sequel], FLOAT32)


def test_the_tables_own_rows_answer_as_their_ids(client, rng):
    prompt = random_prompt(rng, 12)
    answer = client.send(client.reference.embeds(prompt), 5, score_from=-1).json()
    ours, by_ids = Completion.parse(prompt, answer), client.server.generate(prompt, 5, -1)
    assert ours.output == by_ids.output and ours.meta["prompt_tokens"] == 12
    assert ours.logprobs == pytest.approx(by_ids.logprobs, abs=FLOAT32.largest)


def test_swapped_streams_would_be_noticed(client, rng):
    prompt = random_prompt(rng, 12)
    swapped = [token[128:256] + token[:128] + token[256:] for token in client.embeds(prompt)]
    completion = client.parse(prompt, client.send(swapped, 5).json())
    assert not gap(client.reference, [completion]).within(FLOAT32)


@pytest.mark.parametrize("is_batch", [False, True])
def test_samples_share_their_prompt(client, rng, is_batch):
    prompts = [random_prompt(rng, 21) for _ in range(1 + is_batch)]
    sent = [client.embeds(prompt) for prompt in prompts]
    sampling = {"n": 3, "max_new_tokens": 4, "ignore_eos": True}
    answers = client.send(sent if is_batch else sent[0], 4, -1, sampling_params=sampling).json()
    completions = [client.parse(prompts[i // 3], answer) for i, answer in enumerate(answers)]
    assert [c.meta["cached_tokens"] for c in completions] == [20] * 3 * len(prompts)
    assert_matches(client.reference, completions, FLOAT32)


def test_hidden_states(client, rng):
    completion = client.generate(random_prompt(rng, 40), 1, return_hidden_states=True)
    assert_close(completion.meta["hidden_states"][0], client.reference.states(completion.prompt))


def test_whole_numbers_are_numbers(client):
    answers = [client.send([[one] * WIDTH] * 3, 4, -1).json() for one in (1, 1.0)]
    assert answers[0]["output_ids"] == answers[1]["output_ids"]
    instances = [{"input_embeds": [[1] * WIDTH] * 3}]
    sampling = {"sampling_params": {"max_new_tokens": 4, "temperature": 0, "ignore_eos": True}}
    vertex = client.post("/vertex_generate", {"instances": instances, "parameters": sampling})
    assert f'"output_ids": {answers[0]["output_ids"]}' in json.dumps(vertex.json())


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"input_embeds": [[0.5] * 128] * 8}, f"has a width of 128; {RIGHT_SHAPE}"),
        ({"input_embeds": [[[0.5] * 128] * 4] * 2}, f"has a width of 128; {RIGHT_SHAPE}"),
        ({"input_embeds": [TOKEN, [*TOKEN, 0.5]]}, f"has a width of {WIDTH + 1}; {RIGHT_SHAPE}"),
        ({"input_embeds": [[TOKEN], [TOKEN[1:]]]}, RIGHT_SHAPE),
        ({"input_embeds": [[TOKEN], []]}, RIGHT_SHAPE),
        ({"input_embeds": [[]]}, RIGHT_SHAPE),
        ({"input_embeds": []}, "empty"),
        ({"input_embeds": [[*TOKEN[1:], 1e39]]}, "only numbers from"),
        ({"input_embeds": [[*TOKEN[1:], "nan"]]}, "input_embeds"),
        ({"input_embeds": [[TOKEN], [[*TOKEN[1:], -1e20]]]}, "only numbers from"),
        ({"input_embeds": [TOKEN] * 400}, "The prompt has 400 tokens"),
        ({"input_embeds": [TOKEN], "input_ids": [1]}, "without text and input_ids"),
        ({"input_embeds": [TOKEN], "text": "a"}, "without text and input_ids"),
        ({"input_embeds": [TOKEN], "session_params": {"id": "a"}}, "session"),
        ({"input_embeds": [[TOKEN]] * 2, "rid": ["a"]}, "one a prompt"),
        ({"input_ids": [1], "extra_key": "input_embeds:00"}, "must not start with"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_named(server, fields, words):
    response = server.post("/generate", fields)
    assert response.status_code == 400 and words in json.dumps(response.json()), response.text


def test_only_generating_takes_them(server):
    response = server.post("/encode", {"input_embeds": [TOKEN]})
    assert response.status_code == 400 and "only for /generate" in response.text

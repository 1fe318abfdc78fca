"""What clients really send is served: empty fields, another model's defaults, the other APIs."""

import pytest

from support.checkpoints import VOCAB_SIZE
from support.parity import FLOAT32, assert_matches, random_prompt
from support.replies import answer, assert_refused, events
from support.server import generate_body

PROMPT = "Rows"
MESSAGES = [{"role": "user", "content": "Why?"}]
GREEDY = {"model": "m", "temperature": 0}
NATIVE = {"text": PROMPT, "sampling_params": {"max_new_tokens": 2, "temperature": 0}}
EMPTY = [None, "", [], {}]
# A route's schema, a body, and where the text stands in its answer.
ROUTES = {
    "/generate": ("GenerateReqInput", NATIVE, lambda reply: reply["text"]),
    "/v1/completions": (
        "CompletionRequest",
        {"prompt": PROMPT, "max_tokens": 2, **GREEDY},
        lambda reply: reply["choices"][0]["text"],
    ),
    "/v1/chat/completions": (
        "ChatCompletionRequest",
        {"messages": MESSAGES, "max_tokens": 2, **GREEDY},
        lambda reply: reply["choices"][0]["message"]["content"],
    ),
}


def expected_text(talker, route):
    return talker.greedy(talker.chat_prompt(MESSAGES) if "chat" in route else PROMPT, 2)


@pytest.mark.parametrize("empty", EMPTY, ids=repr)
@pytest.mark.parametrize("route", ROUTES)
def test_an_empty_field_is_as_if_absent(server, talker, route, empty):
    schema, body, read = ROUTES[route]
    fields = server.get("/openapi.json").json()["components"]["schemas"][schema]["properties"]
    assert "lora_path" in fields
    reply = answer(server, route, dict.fromkeys(fields, empty) | body)
    assert read(reply) == expected_text(talker, route)


@pytest.mark.parametrize(
    ("empty", "fields"),
    [
        (None, "top_p top_k min_p n min_new_tokens repetition_penalty ignore_eos sampling_seed"),
        ("", "stop stop_regex regex ebnf json_schema structural_tag"),
        ([], "stop stop_regex stop_token_ids"),
        ({}, "logit_bias custom_params"),
    ],
    ids=map(repr, EMPTY),
)
def test_an_empty_sampling_field_is_as_if_absent(server, talker, empty, fields):
    sampling = dict.fromkeys(fields.split(), empty) | NATIVE["sampling_params"]
    reply = answer(server, "/generate", {"text": PROMPT, "sampling_params": sampling})
    assert reply["text"] == talker.greedy(PROMPT, 2)


def test_empty_items_of_a_list(server, talker):
    sampling = {**NATIVE["sampling_params"], "stop": ["", "never"]}
    body = {"text": [PROMPT] * 2, "sampling_params": sampling, "lora_path": ["", None]}
    texts = [reply["text"] for reply in answer(server, "/generate", body)]
    assert texts == [talker.greedy(PROMPT, 2)] * 2


@pytest.mark.parametrize("min_tokens", [0, 1])
def test_stop_ids_of_another_model_are_ignored(server, talker, min_tokens):
    text = talker.greedy(PROMPT, 8)
    end = next(index for index, letter in enumerate(text) if letter != text[0])
    stops = [VOCAB_SIZE, 151645, *talker.encode(text[end])]
    body = {"prompt": PROMPT, "max_tokens": 8, "stop_token_ids": stops, "min_tokens": min_tokens}
    reply = answer(server, "/v1/completions", body | GREEDY)
    assert reply["choices"][0]["matched_stop"] == stops[-1]
    assert reply["usage"]["completion_tokens"] == end + 1


def test_the_stop_token_with_id_0_is_trimmed(server):
    body = {"prompt": PROMPT, "stop_token_ids": [0], "logit_bias": {"0": 100}, **GREEDY}
    (choice,) = answer(server, "/v1/completions", body)["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("", "stop")


def test_responses(server, talker):
    body = {"input": MESSAGES[0]["content"], "max_output_tokens": 5, "temperature": 0}
    body |= {"model": str(server.model), "previous_response_id": "", "stream": None}
    (message,) = answer(server, "/v1/responses", body)["output"]
    assert message["content"][0]["text"] == talker.greedy(talker.chat_prompt(MESSAGES), 5)


def test_vertex(server, talker):
    parameters = {"sampling_params": NATIVE["sampling_params"]}
    body = {"instances": [{"text": PROMPT}], "parameters": parameters}
    replies = answer(server, "/vertex_generate", body)  # older releases give the bare list
    (reply,) = replies["predictions"] if isinstance(replies, dict) else replies
    assert reply["text"] == talker.greedy(PROMPT, 2)


def test_messages(server, talker):
    body, prompt = {"messages": MESSAGES, "max_tokens": 5, **GREEDY}, talker.chat_prompt(MESSAGES)
    assert answer(server, "/v1/messages", body)["content"][0]["text"] == talker.greedy(prompt, 5)
    counted = answer(server, "/v1/messages/count_tokens", {"model": "m", "messages": MESSAGES})
    assert counted["input_tokens"] == len(talker.encode(prompt))


@pytest.mark.parametrize("route", ["/api/generate", "/api/chat"])
def test_ollama(server, talker, route):
    def read(part):
        return part["message"]["content"] if "message" in part else part["response"]

    def body(text, **options):
        given = {"messages": [{"role": "user", "content": text}]} if is_chat else {"prompt": text}
        return {"model": "m", "stream": False, "options": {"temperature": 0, **options}, **given}

    is_chat = route == "/api/chat"
    text = talker.greedy(talker.chat_prompt(MESSAGES) if is_chat else "Why?", 5)
    assert read(answer(server, route, body("Why?", num_predict=5, seed=1))) == text
    assert "".join(map(read, events(server, route, body("Why?", num_predict=5)))) == text
    for unlimited in ({}, {"num_predict": -1}):
        reply = answer(server, route, body("Why?", stop=[text[4]], **unlimited))
        assert read(reply) == text[: text.index(text[4])]
    for stream in (False, True):
        too_long = body("a" * 400, num_predict=1) | {"stream": stream}
        assert_refused(server.post(route, too_long), "Shorten it")


def test_tokenizing(server, talker):
    for text in (PROMPT, ""):
        assert answer(server, "/v1/tokenize", {"prompt": text})["tokens"] == talker.encode(text)
        assert answer(server, "/v1/detokenize", {"tokens": talker.encode(text)})["text"] == text
    assert answer(server, "/v1/tokenize", {"prompt": []})["tokens"] == []


def test_the_server_reports_n_and_its_longest_request(server, talker, rng):
    assert server.info["scale_seq_streams"] == talker.streams
    (card,) = server.get("/v1/models").json()["data"]
    longest = card["max_model_len"]
    assert server.get(f"/v1/models/{card['id']}").json()["max_model_len"] == longest
    prompt = random_prompt(rng, longest + 1)
    for new_tokens in range(6):
        sampling = {"max_new_tokens": new_tokens, "temperature": 0}
        completion = server.generate(
            prompt[: longest - new_tokens], new_tokens, longest - 8, sampling_params=sampling
        )
        assert len(completion.ids) == longest
        assert_matches(talker, [completion], FLOAT32)
    assert_refused(server.post("/generate", generate_body(prompt, 0)), f"has {longest}.")

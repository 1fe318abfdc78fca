"""`cache_salt` and `extra_key` keep prefixes apart, on every route."""

import pytest

from support.replies import answer, assert_refused

ROUTES = {
    "/generate": lambda text: {"text": text, "sampling_params": {"max_new_tokens": 1}},
    "/v1/completions": lambda text: {"prompt": text, "max_tokens": 1},
    "/v1/chat/completions": lambda text: {"messages": turn(text), "max_tokens": 1},
    "/invocations": lambda text: {"messages": turn(text), "max_tokens": 1},
    "/v1/messages": lambda text: {"messages": turn(text), "max_tokens": 1},
    "/v1/responses": lambda text: {"input": text, "max_output_tokens": 3},
    "/v1/score": lambda text: {"query": text, "items": ["a"], "label_token_ids": [1]},
    "/api/chat": lambda text: {"messages": turn(text), "options": {"num_predict": 1}},
    "/api/generate": lambda text: {"prompt": text, "options": {"num_predict": 1}},
}
TENANTS = [
    {},
    {"cache_salt": "A"},
    {"cache_salt": "B"},
    {"extra_key": "A"},
    {"cache_salt": "ab", "extra_key": "c"},
    {"cache_salt": "a", "extra_key": "bc"},
]


def turn(text):
    return [{"role": "user", "content": text}]


@pytest.mark.short
@pytest.mark.parametrize("route", ROUTES)
def test_each_tenant_reuses_only_its_own(server, route):
    def reuses(tenant):
        before = server.metric("cached_tokens_total")
        answer(server, route, body | tenant)
        return server.metric("cached_tokens_total") > before

    server.flush()
    body = ROUTES[route]("One prompt.") | {"model": str(server.model), "stream": False}
    assert [reuses(tenant) for tenant in TENANTS * 2] == [False] * 6 + [True] * 6


@pytest.mark.parametrize("field", ["cache_salt", "extra_key"])
def test_one_key_a_prompt(server, field):
    server.flush()
    prompts = [list(range(20))] * 2
    for keys, reused in ((["A", "B"], [0, 0]), (["C", "B"], [0, 16])):
        completions = server.generate_batch(prompts, 1, -1, **{field: keys})
        assert [each.meta["cached_tokens"] for each in completions] == reused
    assert_refused(server.post("/generate", {"input_ids": prompts, field: ["A"]}), field)

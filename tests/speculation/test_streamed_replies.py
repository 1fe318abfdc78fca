"""A streamed reply adds up to the whole one, however many tokens a step gives."""

import contextlib
import os

import pytest

from speculation import routes
from speculation.reciter import SCRIPTS, prompt_for, write_reciter
from speculation.routes import Ask, assert_all_agree
from support.server import Server
from support.speculation import ALWAYS

NGRAM = "--speculative-algorithm NGRAM --speculative-num-draft-tokens 8"
PARSERS = {
    "qwen": "--reasoning-parser qwen3 --tool-call-parser qwen",
    "coder": "--reasoning-parser qwen3-thinking --tool-call-parser qwen3_coder",
    "hermes": "--tool-call-parser hermes",
    "r1": "--reasoning-parser deepseek-r1",
}


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(name, marks=pytest.mark.short if name == "qwen" else pytest.mark.slow)
        for name in PARSERS
    ],
)
def servers(request, tmp_path_factory):
    """Without speculation, and with it."""
    folder = tmp_path_factory.mktemp("recited")
    model = write_reciter(folder / "model")
    with contextlib.ExitStack() as running:
        started = [
            running.push(Server(model, folder, f"{PARSERS[request.param]} {flags}", env=ALWAYS))
            for flags in ("", NGRAM)
        ]
        yield [server.wait() for server in started]


def test_the_model_recites_and_drafts_are_accepted(servers):
    for index, script in enumerate(SCRIPTS):
        assert assert_all_agree(servers, routes.generate, Ask(prompt_for(index))).text == script
    body = {"text": prompt_for(0), "sampling_params": {"temperature": 0}}
    meta = servers[1].post("/generate", body).json()["meta_info"]
    assert meta["completion_tokens"] > 2 * meta["spec_verify_ct"]


@pytest.mark.parametrize("route", [routes.chat, routes.messages, routes.responses])
def test_whole_scripts(servers, route):
    replies = [assert_all_agree(servers, route, Ask(prompt_for(i))) for i in range(len(SCRIPTS))]
    if servers[0].info["tool_call_parser"] == "qwen":
        first = replies[0].exact_parts()
        assert first["reasoning"].strip() == "Two cities."
        assert first["text"].strip() == "I will look both up."
        assert [arguments["city"] for _, arguments in first["calls"]] == ["Oslo", "Bern"]


@pytest.mark.parametrize("route", routes.ROUTES)
def test_any_limit_or_stop(servers, route, rng):
    for _ in range(int(os.environ.get("STREAM_EXAMPLES", 10))):
        index = rng.randrange(len(SCRIPTS))
        assert_all_agree(servers, route, routes.draw_ask(rng, prompt_for(index), SCRIPTS[index]))


def test_a_stop_string_is_found_however_it_is_cut(servers):
    """The tokenizer spells the first in one token, and the model in several."""
    for index, stop in ((2, "<think>"), (2, "3 € <"), (0, "cities.\n</")):
        reply = assert_all_agree(servers, routes.completions, Ask(prompt_for(index), stop=(stop,)))
        assert reply.text == SCRIPTS[index].partition(stop)[0]

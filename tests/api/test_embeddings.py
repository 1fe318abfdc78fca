"""Embedding mode pools the last row of the last token, however the prompt was computed."""

import random

import pytest

from support.checkpoints import write_checkpoint
from support.parity import assert_close, random_prompt
from support.reference import Reference
from support.server import Server

pytestmark = pytest.mark.slow

CHUNK = 32


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedding")
    model = write_checkpoint(folder / "model", 4)
    with Server(model, folder, f"--is-embedding --chunked-prefill-size {CHUNK}") as server:
        yield server


def check(server, prompts):
    response = server.post("/v1/embeddings", {"model": "default", "input": prompts})
    assert response.ok, response.text
    reference = Reference(server.model)
    for prompt, answer in zip(prompts, response.json()["data"], strict=True):
        state = reference.states(prompt)[-1]
        assert_close(answer["embedding"], state / state.norm())
    assert response.json()["usage"]["prompt_tokens"] == sum(map(len, prompts))


@pytest.mark.parametrize("sizes", [(1, 2, 9, 17), (CHUNK, CHUNK + 1, 3 * CHUNK + 5, 4)], ids=str)
def test_within_and_across_chunks(server, sizes):
    check(server, [random_prompt(random.Random(size), size) for size in sizes])


def test_on_a_prefix_hit(server):
    prompt, other = (random_prompt(random.Random(size), size) for size in (80, 3))
    check(server, [prompt])
    before = server.metric("cached_tokens_total")
    check(server, [prompt, prompt[:50] + other])
    assert server.metric("cached_tokens_total") - before == 79 + 50

"""With `--enable-mixed-chunk`, decode steps ride along with a prefill, also in a full pool."""

import random

import pytest

from support import mixing, scenarios, soak
from support.checkpoints import write_checkpoint
from support.parity import FLOAT32, assert_matches, random_prompt
from support.reference import Reference
from support.server import Server

POOL = 256


@pytest.fixture(
    scope="module",
    params=[
        "--page-size 1",
        "--page-size 4 --disable-radix-cache",
        pytest.param("--page-size 8", marks=pytest.mark.slow),
        pytest.param("--page-size 4 --disable-overlap-schedule", marks=pytest.mark.slow),
    ],
)
def server(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    flags = f"--enable-mixed-chunk --chunked-prefill-size 32 {scenarios.SMALL_POOL} {POOL}"
    model = write_checkpoint(folder / "model", 2)
    with Server(model, folder, f"{flags} {request.param}", env=soak.ENV) as server:
        yield server


def test_decoding_beside_a_long_prompt(server):
    mixing.check_decoding_beside_a_long_prompt(server, Reference(server.model), FLOAT32)


def test_decoding_leaves_room_for_the_rest_of_a_prompt(server):
    """At some of these lengths, the first request ends just as the others must sit a step out."""
    reference, rng = Reference(server.model), random.Random(0)
    page = server.info["page_size"]
    short = (16, 2, 2, 2, 2, 2)
    room = POOL - sum(max(length, page) for length in short)
    for length in range(room - 8 * page - 24, room - 2 * page - 6, page + 2):
        prompts = [random_prompt(rng, n) for n in (*short, length)]
        mixing.check_unscored(server, reference, FLOAT32, prompts, [4, 9, 9, 9, 9, 9, 1])


def test_no_second_prompt_is_chunked_into_the_rest_of_a_page(server):
    """A decoding request takes one token of the chunk, which then ends in part of a page."""
    server.flush()
    rng = random.Random(0)
    prompts = [random_prompt(rng, length) for length in (4, 36, 50, 9)]
    sampling = [
        {"max_new_tokens": 6, "temperature": 0, "ignore_eos": prompt is prompts[-1]}
        for prompt in prompts
    ]
    completions = server.generate_batch(prompts, 6, sampling_params=sampling)
    assert [len(c.logprobs) for c in completions] == [len(c.ids) - 1 for c in completions]
    assert_matches(Reference(server.model), completions, FLOAT32)
    server.assert_idle()


@pytest.mark.slow
def test_short_soak(server):
    soak.short_soak(server, num_requests=200, seed=1)

"""The real server on the CPU agrees with the reference, however the scheduler moves a request."""

import pytest

from support import embeds, scenarios
from support.checkpoints import write_checkpoint
from support.parity import FLOAT32
from support.reference import Reference
from support.server import Server

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
LINEAR = {"rope_type": "linear", "factor": 2.0}


def rope(scaling):
    return {"rope_parameters": {"rope_theta": 10.0, **scaling}}


# The streams, what else differs in the checkpoint, and the flags.
SETUPS = {
    "n1": (1, {"attention_bias": True}, "--page-size 16"),
    "n2": (2, {"tie_word_embeddings": True, **rope(LINEAR)}, "--page-size 8 --trust-remote-code"),
    "n4": (4, {"shards": 3, **rope(YARN)}, "--page-size 16"),
    "n8": (8, {}, "--page-size 4"),
    "n3-chunk-cache": (3, {}, "--disable-radix-cache --disable-overlap-schedule"),
    "n2-mixed-chunks": (2, {}, "--enable-mixed-chunk --schedule-policy lpm"),
}
MARKS = {"n4": pytest.mark.short, "n2-mixed-chunks": pytest.mark.slow}


@pytest.fixture(
    scope="module", params=[pytest.param(name, marks=MARKS.get(name, ())) for name in SETUPS]
)
def served(request, tmp_path_factory):
    streams, differences, flags = SETUPS[request.param]
    folder = tmp_path_factory.mktemp(request.param)
    # Stock Qwen3 renames every weight when the folder's name has this word in it.
    model = write_checkpoint(folder / "my-Embedding-run", streams, **differences)
    flags += f" --dtype float32 --chunked-prefill-size 32 {scenarios.SMALL_POOL} 384"
    with Server(model, folder, flags) as server:
        yield server, Reference(model)


@pytest.mark.parametrize("scenario", scenarios.ALL)
def test_matches_the_reference(served, scenario):
    server, reference = served
    scenarios.check(scenario, server, reference, FLOAT32)


def test_input_embeds(served):
    server, reference = served
    embeds.check_briefly(server, FLOAT32)
    if reference.streams == 4:  # the server that every release starts
        for scenario in embeds.ALL:
            embeds.check(scenario, server, FLOAT32)


def test_one_line_gives_the_capacity(served):
    server, reference = served
    token_bytes = reference.streams * 2 * 2 * 2 * 128 * 4  # layers, K and V, heads, head, float32
    assert (
        f"n={reference.streams}, {token_bytes} KV bytes a token, a pool of 384 tokens, prompts of"
        in server.log
    )

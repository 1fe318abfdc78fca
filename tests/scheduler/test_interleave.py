"""A long prompt does not freeze the streams that are decoding."""

import re
from types import SimpleNamespace

import pytest

from benchmarks import shapes
from sglang.srt.scale_seq.scheduler.interleave.chunk_size import chunk_tokens
from support import interleave, scenarios, soak
from support.checkpoints import write_checkpoint
from support.parity import FLOAT32
from support.reference import Reference
from support.server import Server

CHUNK, POOL = 96, 640
FLAGS = f"--chunked-prefill-size {CHUNK} --decode-log-interval 1 {scenarios.SMALL_POOL} {POOL}"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), 4)


@pytest.fixture(
    scope="module",
    params=[
        "--page-size 4",
        pytest.param("--disable-overlap-schedule --disable-radix-cache", marks=pytest.mark.slow),
    ],
)
def server(request, model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("turns")
    with Server(model, folder, f"{FLAGS} {request.param}", env=soak.ENV) as server:
        yield server


def test_streams_decode_between_short_chunks(server, model):
    interleave.check_interleaving(server, Reference(model), FLOAT32)


@pytest.mark.parametrize(
    ("lengths", "new_tokens", "stream"),
    [((4 * CHUNK,), (2,), True), ((8, 4 * CHUNK - 8), (9, 2), False)],
    ids=["alone", "no-stream"],
)
def test_chunks_stay_whole_if_no_stream_waits(server, model, lengths, new_tokens, stream):
    passes = interleave.run_together(server, Reference(model), FLOAT32, lengths, new_tokens, stream)
    assert passes[:4] == [CHUNK] * 4


def test_streams_leave_room_for_the_rest_of_a_prompt(server, model):
    """They fill the first chunk. The prompt then fits beside them, but not once they have grown."""
    for length in (POOL - 170, POOL - 145):
        lengths, new_tokens = (*[CHUNK // 8] * 8, length), (*[24] * 8, 1)
        interleave.run_together(server, Reference(model), FLOAT32, lengths, new_tokens)


@pytest.mark.slow
def test_turns_can_be_switched_off(model, tmp_path):
    with Server(model, tmp_path, FLAGS, env={"SGLANG_SCALE_SEQ_TURNS": "off"}) as server:
        lengths = (8, 4 * CHUNK - 8)
        passes = interleave.run_together(server, Reference(model), FLOAT32, lengths, (9, 2))
    assert passes[:4] == [CHUNK] * 4


LOG_LAUNCHES = """
import functools
from sglang.srt.managers.tp_worker import TpModelWorker

launch = TpModelWorker.forward_batch_generation

@functools.wraps(launch)
def logged(self, batch, *args, **named):
    print("launch", "step" if batch.forward_mode.is_decode() else "prefill", flush=True)
    return launch(self, batch, *args, **named)

TpModelWorker.forward_batch_generation = logged
"""


@pytest.mark.slow
def test_a_steps_tokens_go_out_before_the_next_chunk(model, tmp_path):
    (prelude := tmp_path / "prelude.py").write_text(LOG_LAUNCHES)
    body = {"input_ids": [[5] * 8, [7] * 4 * CHUNK], "stream": True}
    body["sampling_params"] = [{"max_new_tokens": n, "ignore_eos": True} for n in (20, 1)]
    with Server(model, tmp_path, FLAGS, env={"SGLANG_TEST_PRELUDE": str(prelude)}) as server:
        server.flush()
        start = len(server.log)
        assert server.post("/generate", body).ok
        server.assert_idle()
        events = re.findall("launch step|launch prefill|Decode batch", server.log[start:])

    def unsent(launch):
        steps = [i for i, event in enumerate(events) if event == launch]
        return [events[:i].count("launch step") - events[:i].count("Decode batch") for i in steps]

    assert len(unsent("launch prefill")) > 4
    assert not any(unsent("launch prefill"))
    assert unsent("launch step")[-1] == 1  # steps still overlap


@pytest.mark.parametrize(
    ("shape", "tokens"),
    [
        ("8b", [640, 384, 256, 80, 16]),
        ("1.7b", [1024, 1024, 768, 192, 32]),
        ("tiny", [1024] * 5),
    ],
)
def test_a_chunk_shrinks_with_the_context_and_the_size_of_the_model(shape, tokens):
    config = SimpleNamespace(
        architectures=["Qwen3ScaleSeqForCausalLM"], scale_seq_times=7, **shapes.SHAPES[shape].fields
    )
    contexts = (0, 2048, 4096, 20480, 131072)
    assert [chunk_tokens(config, 1024, 16, each, on_gpu=True) for each in contexts] == tokens

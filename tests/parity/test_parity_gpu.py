"""The real server in bfloat16 agrees with the reference, on each backend, eager and in graphs."""

import gzip
import json
import random

import pytest

from support import embeds, interleave, mixing, scenarios
from support.fleet import Setup, serving
from support.parity import BFLOAT16, assert_matches, random_prompt
from support.release import release
from support.server import ADMIN

pytestmark = pytest.mark.gpu

POOL = f"{scenarios.SMALL_POOL} 1024"
EAGER = "--cuda-graph-backend-decode disabled --cuda-graph-backend-prefill disabled"
ALSO_EAGER = [
    "--disable-cuda-graph" if release().startswith("0.") else EAGER,
    "--disable-decode-cuda-graph --disable-prefill-cuda-graph",
    '--cuda-graph-config {"decode":{"backend":"disabled"},"prefill":{"backend":"disabled"}}',
]
UP_TO = "--cuda-graph-max-bs-decode 16 --cuda-graph-max-bs-prefill 128"
MIXED = "--enable-mixed-chunk"
CASCADE = {"SGLANG_SCALE_SEQ_CASCADE": "on"}
DEVICE_TABLES = {"SGLANG_SCALE_SEQ_TABLES": "device"}
TIED = {"tie_word_embeddings": True}


def setup(backend, streams, flags="", **options):
    name = f"{backend}-n{streams}" + ("-eager" if "disable" in flags else "")
    return Setup(name, streams, f"--attention-backend {backend} {POOL} {flags}", **options)


CASCADING = [
    setup("fa3", 4, env=CASCADE | ADMIN),
    setup("fa3", 8, f"{EAGER} --page-size 1", env=CASCADE),
    setup("triton", 8, env=CASCADE),
]
MIXING = [
    setup("fa3", 2, f"{MIXED} --page-size 16", config=TIED, env=DEVICE_TABLES),
    setup("fa3", 4, f"{MIXED} {ALSO_EAGER[0]} --page-size 16"),
    setup("triton", 3, f"{MIXED} --page-size 1", config={"head_dim": 64}),
    setup("flashinfer", 8, MIXED),
]
SETUPS = [
    setup("fa3", 1, "--page-size 16", config={"attention_bias": True}, graphs=UP_TO),
    setup("fa3", 8, env=ADMIN),
    setup("fa3", 1, f"{ALSO_EAGER[1]} --page-size 32"),
    setup("fa3", 2, f"{ALSO_EAGER[2]} --page-size 32", config=TIED),
    setup("flashinfer", 3, f"{EAGER} --page-size 1"),
    *MIXING,
    *CASCADING,
]


@serving(*SETUPS)
@pytest.mark.parametrize("scenario", scenarios.ALL)
def test_matches_the_reference(served, scenario):
    server, reference = served
    scenarios.check(scenario, server, reference, BFLOAT16)


@serving(*SETUPS)
def test_padded_batches_replay_graphs(served, request):
    server, reference = served
    before = server.graph_replays()
    scenarios.check(scenarios.batch, server, reference, BFLOAT16)
    expected = "eager" not in request.node.name
    after = server.graph_replays()
    assert [now > then for now, then in zip(after, before, strict=True)] == [expected] * 2


@serving(CASCADING[0], *MIXING[2:])
@pytest.mark.parametrize("scenario", embeds.ALL)
def test_input_embeds(served, scenario):
    embeds.check(scenario, served[0], BFLOAT16)


@serving(CASCADING[0], MIXING[-1])
def test_input_embeds_decode_in_graphs(served):
    server, _ = served
    eager = server.metric("cuda_graph_passes_total", "decode_none")
    before, _ = server.graph_replays()
    embeds.check(scenarios.batch, server, BFLOAT16)
    assert server.graph_replays()[0] > before
    assert server.metric("cuda_graph_passes_total", "decode_none") == eager


@serving(*MIXING)
def test_decoding_beside_a_long_prompt(served):
    mixing.check_decoding_beside_a_long_prompt(*served, BFLOAT16)


@serving(SETUPS[1], CASCADING[2])
def test_streams_decode_between_chunks(served):
    interleave.check_interleaving(*served, BFLOAT16)


@serving(*CASCADING)
def test_cascade_over_several_prefixes(served):
    """Two prefixes on one trunk, interleaved with each other and with a request that has none."""
    server, reference = served
    server.flush()
    rng = random.Random(0)
    trunk = random_prompt(rng, 40)
    prefixes = [trunk + random_prompt(rng, n) for n in (90, 60)]
    server.generate_batch(prefixes, 1)
    prompts = [prefixes[i % 2] + random_prompt(rng, 1 + i) for i in range(6)]
    prompts.insert(3, random_prompt(rng, 50))
    assert_matches(reference, server.generate_batch(prompts, 20, score_from=-1), BFLOAT16)
    assert "cascade attention is reading shared prefixes once" in server.log
    server.assert_idle()


@serving(SETUPS[1], CASCADING[0])
def test_a_decode_step_never_waits_for_the_stream(served, tmp_path):
    server, _ = served
    prompts = [[7] * 70 + [last] for last in range(3)]
    server.generate_batch(prompts, 4)
    profile = {"output_dir": str(tmp_path), "activities": ["CPU", "GPU"], "with_stack": False}
    assert server.post("/start_profile", profile).ok
    server.generate_batch(prompts, 60, score_from=-1)
    assert server.post("/stop_profile").ok
    (trace,) = tmp_path.glob("*.trace.json.gz")
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    calls = sorted((e["ts"], e["name"]) for e in events if e.get("cat") == "cuda_runtime")
    replays = [time for time, name in calls if name.startswith("cudaGraphLaunch")]
    steady = {name for time, name in calls if replays[-40] <= time <= replays[-10]}
    assert not steady & {"cudaStreamSynchronize", "cudaDeviceSynchronize", "cudaMemcpy"}

"""Each draft in bfloat16, on both backends, through graphs, the cascade and FP8."""

import random
from dataclasses import dataclass

import pytest
import torch

from support import drafts, embeds, interleave, scenarios, speculation
from support.fleet import GPU_FLAGS, Setup, serving
from support.fp8 import FP8, round_kv, round_weights
from support.parity import BFLOAT16, assert_matches
from support.server import Server
from support.speculation import accepted, assert_greedy, prompt_of_words

pytestmark = pytest.mark.gpu


@dataclass(eq=False)
class Drafted(Setup):
    algorithm: str = "NGRAM"
    quantise: object = None
    variant: str = ""

    def start(self, folder):
        model = drafts.write_target_for(self.algorithm, folder / "model", self.streams)
        flags = f"{GPU_FLAGS} {scenarios.SMALL_POOL} 1024 --page-size 16 --random-seed 0"
        differences = drafts.VARIANTS.get(self.variant, {})
        flags += f" {drafts.prepare(self.algorithm, folder / 'draft', **differences)} {self.flags}"
        env = speculation.ALWAYS | {"SGLANG_SCALE_SEQ_CASCADE": "on"} | self.env
        return Server(model, folder, flags, device="cuda", env=env)

    def reference(self, server):
        reference = super().reference(server)
        return self.quantise(reference) if self.quantise else reference


def drafted(algorithm, backend, streams, flags="", **options):
    flags = f"--attention-backend {backend} {flags}"
    name = f"{options.get('variant', algorithm)}-{backend}"
    return Drafted(name, streams, flags, algorithm=algorithm, **options)


def to_fp8(reference):
    return round_kv(round_weights(reference), torch.float8_e4m3fn, queries_too=False)


# At n=8, batches of 9 and more are too large for these chains, and decode plainly.
LONG_CHAINS = drafted("NGRAM", "triton", 8, "--speculative-num-draft-tokens 16")
EACH_DRAFT = [
    drafted("NGRAM", "fa3", 8),
    drafted("STANDALONE", "fa3", 4),
    drafted("EAGLE3", "fa3", 2),
    drafted("EAGLE3", "triton", 3, "--cuda-graph-bs-decode 1 2 4"),  # larger batches are eager
]
SETUPS = [*EACH_DRAFT, LONG_CHAINS]
VARIANTS = [
    drafted("EAGLE3", "fa3", 4, variant="eagle3.1"),
    drafted("EAGLE3", "triton", 2, "--enable-deterministic-inference", variant="eagle3.1"),
    drafted("EAGLE3", "fa3", 2, variant="speculators"),
]
QUANTISED = drafted(
    "STANDALONE", "triton", 2, "--quantization fp8 --kv-cache-dtype fp8_e4m3", quantise=to_fp8
)


@serving(*EACH_DRAFT)
def test_input_embeds(served):
    embeds.check_briefly(served[0], BFLOAT16)


@serving(EACH_DRAFT[0])
def test_streams_decode_between_chunks(served):
    interleave.check_interleaving(*served, BFLOAT16)


@serving(*EACH_DRAFT)
def test_every_accepted_length(served):
    server, reference = served
    speculation.check_every_accepted_length(server, reference, BFLOAT16)
    before = server.graph_replays()
    scenarios.check(scenarios.batch, server, reference, BFLOAT16)
    assert all(now > then for now, then in zip(server.graph_replays(), before, strict=True))


@serving(*SETUPS, *VARIANTS, QUANTISED)
def test_the_draft_proposes_what_its_reference_does(served):
    """Rounding turns a few near ties, and each shifts the steps after it."""
    assert speculation.share_as_the_reference_drafts(*served) > 0.8


@serving(*SETUPS)
@pytest.mark.parametrize("scenario", scenarios.ALL)
def test_matches_the_reference(served, scenario):
    scenarios.check(scenario, *served, BFLOAT16)


@serving(*SETUPS)
@pytest.mark.parametrize("num_requests", [3, 11])
def test_chains_over_a_shared_prefix(served, num_requests):
    server, reference = served
    server.flush()
    rng = random.Random(0)
    shared = prompt_of_words(rng, 97)
    server.generate(shared, 1)
    prompts = [shared + prompt_of_words(rng, 1 + index) for index in range(num_requests)]
    assert_greedy(reference, server.generate_batch(prompts, 30, score_from=-1), BFLOAT16)
    assert "cascade attention is reading shared prefixes once" in server.log
    server.assert_idle()


@serving(EACH_DRAFT[1])
@pytest.mark.parametrize("sampling", speculation.SAMPLINGS, ids="-".join)
def test_sampling_has_the_targets_distribution(served, sampling):
    speculation.check_sampling(*served, BFLOAT16, sampling)


@serving(EACH_DRAFT[0])
def test_a_grammar(served):
    speculation.check_grammar(*served, BFLOAT16)


@serving(QUANTISED)
def test_fp8_weights_and_kv(served):
    server, reference = served
    rng = random.Random(0)
    ways = (scenarios.alone, scenarios.batch, scenarios.prefix_hit, scenarios.chunks)
    completions = [completion for scenario in ways for completion in scenario(server, rng)]
    assert_matches(reference, completions, FP8)
    assert max(accepted(completions)) > 0
    server.assert_idle()

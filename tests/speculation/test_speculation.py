"""Speculation never changes an answer, and each draft proposes what its reference does."""

import contextlib
import functools
import random
import re

import pytest
from safetensors.torch import load_file

from support import drafts, embeds, interleave, parallel, scenarios, speculation
from support.checkpoints import SHAPE, write_files
from support.drafts import WORDS
from support.parity import FLOAT32, assert_close
from support.reference import Reference
from support.server import ADMIN, Server
from support.speculation import accepted, assert_greedy, prompt_of_words
from support.trainer import Trainer, assert_accepted

CONTEXT = 256
TAPS = {
    "eagle_config": {"eagle_aux_hidden_state_layer_ids": [-1, 0, 1]},
    "max_position_embeddings": CONTEXT // 2,  # as in published drafts, which state what they saw
}
# The algorithm, the streams and layers of the target, what differs in the draft, and the flags.
SETUPS = {
    "ngram": ("NGRAM", 8, 2, {}, "--speculative-num-draft-tokens 8"),
    "standalone": ("STANDALONE", 4, 2, {}, ""),
    "eagle3": ("EAGLE3", 2, 3, TAPS, "--page-size 16"),
    "eagle3.1": ("EAGLE3", 2, 3, drafts.VARIANTS["eagle3.1"], ""),
    "speculators": ("EAGLE3", 3, 3, drafts.VARIANTS["speculators"], ""),
    "standalone-tp2": ("STANDALONE", 3, 2, {}, "--tp-size 2 --speculative-num-steps 1"),
    "eagle3-tp2": ("EAGLE3", 2, 4, {}, "--tp-size 2 --disable-overlap-schedule"),
}
QUICK, SPLIT = ("ngram", "standalone", "eagle3"), ("standalone-tp2", "eagle3-tp2")


def serving(*quick, slow=()):
    names = [*quick, *(pytest.param(name, marks=pytest.mark.slow) for name in slow)]
    return pytest.mark.parametrize("served", names, indirect=True)


def start(name, folder):
    algorithm, streams, layers, draft, flags = SETUPS[name]
    model = drafts.write_target(folder / "model", streams, num_hidden_layers=layers)
    flags += f" {drafts.prepare(algorithm, folder / 'draft', **draft)} --random-seed 0"
    flags += f" --chunked-prefill-size 32 --context-length {CONTEXT} {scenarios.SMALL_POOL} 384"
    flags += " --decode-log-interval 1"
    ranks = parallel.cpu_ranks(2) if name in SPLIT else {}
    return Server(model, folder, flags, env=speculation.ALWAYS | ADMIN | ranks)


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """Each starts when it is first asked for, and stays."""
    with contextlib.ExitStack() as running:
        yield functools.cache(
            lambda name: running.enter_context(start(name, tmp_path_factory.mktemp(name)))
        )


@pytest.fixture
def served(servers, request):
    server = servers(request.param)
    return server, Reference(server.model)


@serving("ngram")
def test_streams_decode_between_short_chunks(served):
    interleave.check_interleaving(*served, FLOAT32)


@serving(*QUICK)
def test_streams_may_end_between_the_chunks(served):
    interleave.run_together(*served, FLOAT32, (4, 4, 4, 4, 160), (1, 2, 5, 60, 2))


@serving(*QUICK, slow=SPLIT)
def test_every_accepted_length(served):
    speculation.check_every_accepted_length(*served, FLOAT32)


@serving(*QUICK, "eagle3.1", pytest.param("speculators", marks=pytest.mark.short), slow=SPLIT)
def test_the_draft_proposes_what_its_reference_does(served):
    assert speculation.share_as_the_reference_drafts(*served) == 1


@serving(*QUICK, slow=SPLIT)
def test_input_embeds(served):
    embeds.check_briefly(served[0], FLOAT32)


@serving("standalone", slow=["ngram", "eagle3"])
@pytest.mark.parametrize("scenario", scenarios.ALL)
def test_matches_the_reference(served, scenario):
    scenarios.check(scenario, *served, FLOAT32)


@serving("standalone")
@pytest.mark.parametrize("sampling", speculation.SAMPLINGS, ids=lambda s: "-".join(s))
def test_sampling_has_the_targets_distribution(served, sampling):
    speculation.check_sampling(*served, FLOAT32, sampling)


@serving("standalone", slow=SPLIT[:1])
def test_a_grammar(served):
    speculation.check_grammar(*served, FLOAT32)


@serving(*QUICK)
def test_the_longest_request_is_served(served):
    server, reference = served
    (card,) = server.get("/v1/models").json()["data"]
    prompt = prompt_of_words(random.Random(0), card["max_model_len"])
    for length in (len(prompt), len(prompt) - 9):
        completion = server.generate(prompt[:length], CONTEXT - length, score_from=-1)
        assert len(completion.ids) > len(prompt)
        assert_greedy(reference, [completion], FLOAT32)
    server.assert_idle()


@serving(*QUICK)
def test_outputs_that_reach_the_contexts_end(served):
    server, reference = served
    rng, width = random.Random(0), server.info["speculative_num_draft_tokens"]
    shared = prompt_of_words(rng, CONTEXT - 24)
    prompts = [shared + prompt_of_words(rng, 1 + index) for index in range(3)]
    server.generate(shared, 1, score_from=-1)
    endless = {"max_new_tokens": None, "temperature": 0, "ignore_eos": True}
    completions = server.generate_batch(prompts, None, -1, sampling_params=endless)
    assert all(CONTEXT - 2 - width <= len(c.ids) <= CONTEXT for c in completions)
    assert_greedy(reference, completions, FLOAT32)
    server.assert_idle()


@serving("ngram")
def test_the_first_reason_to_stop_within_a_chain_wins(served):
    server, _ = served
    rng, tried = random.Random(0), 0
    for whole in server.generate_batch([prompt_of_words(rng, 20) for _ in range(8)], 16):
        text = "".join(chr(token + 33) for token in whole.output)
        stops = [text[end - 3 : end] for end in (9, 7, 6)]  # the latest is listed first
        end = min(text.index(stop) for stop in stops) + 3
        sampling = {"temperature": 0, "stop": stops, "max_new_tokens": end + 1}
        cut = server.generate(whole.prompt, None, sampling_params=sampling)
        assert (cut.output, cut.meta["finish_reason"]["type"]) == (whole.output[:end], "stop")
        tried += max(accepted([cut]), default=0) > 0
    assert tried > 2


@serving("ngram")
def test_a_stop_token_waits_for_min_new_tokens(served):
    server, _ = served
    prompts = [prompt_of_words(random.Random(seed), 12) for seed in range(6)]
    sampling = {"temperature": 0, "min_new_tokens": 9, "max_new_tokens": 20}
    sampling |= {"stop_token_ids": [WORDS[0]], "logit_bias": {str(WORDS[0]): 50}}
    completions = server.generate_batch(prompts, None, sampling_params=sampling)
    assert [c.output.index(WORDS[0]) for c in completions] == [9] * 6
    assert {len(c.output) for c in completions} == {10}
    assert max(accepted(completions)) > 0


@serving("ngram")
def test_top_and_chosen_logprobs(served):
    server, reference = served
    prompts = [prompt_of_words(random.Random(seed), 12) for seed in range(3)]
    asked = {"top_logprobs_num": [2, 0, 1], "token_ids_logprob": [[7, 64], [65], [66, 9, 67]]}
    completions = server.generate_batch(prompts, 14, -1, **asked)
    for completion, count, ids in zip(completions, *asked.values(), strict=True):
        rows = reference.distributions(completion.ids)[11:-1]
        for key, expected in (("top", rows.topk(count).values), ("token_ids", rows[:, ids])):
            if expected.numel():
                found = completion.meta[f"output_{key}_logprobs"]
                assert_close([[entry[0] for entry in row] for row in found], expected)


@serving("ngram")
def test_a_large_batch_decodes_plainly(served):
    server, reference = served
    most = int(re.search(r"for up to (\d+) requests", server.log)[1])
    prompts = [[WORDS[index % 4]] for index in range(most + 1)]
    server.flush()
    completions = server.generate_batch(prompts, 4)
    assert_greedy(reference, completions, FLOAT32)
    assert accepted(completions)[0] >= 2 * len(prompts)


@serving("ngram")
def test_metrics_count_tokens(served):
    server, _ = served
    before = server.metric("generation_tokens_total")
    meta = server.generate(prompt_of_words(random.Random(0), 30), 50).meta
    assert meta["spec_accept_length"] == 50 / meta["spec_verify_ct"] > 1
    assert server.metric("generation_tokens_total") - before == 50
    assert 1 <= server.metric("spec_accept_length") <= server.info["speculative_num_draft_tokens"]


@serving("standalone")
def test_an_update_changes_the_target_alone(served, tmp_path):
    server, reference = served
    trainer = Trainer(server, tmp_path, FLOAT32)
    newer = drafts.write_qwen3(tmp_path / "newer", trainer.config, seed=5)

    def assert_serves(reference):
        assert_greedy(reference, [server.generate([WORDS[0]] * 9, 12, score_from=-1)], FLOAT32)

    assert_serves(reference)
    assert_accepted(trainer.from_path(newer))
    assert_serves(Reference(newer))
    assert_accepted(trainer.from_tensors(load_file(server.model / "model.safetensors")))
    assert_serves(reference)
    assert speculation.share_as_the_reference_drafts(server, reference) == 1


def test_a_draft_stands_aside_and_then_reads_what_it_missed(tmp_path):
    """The draft is the model's twin, so a step accepts a whole chain unless it decodes plainly."""
    model, rng = drafts.write_target(tmp_path / "model", 1), random.Random(0)
    tensors = load_file(model / "model.safetensors")
    twin = write_files(tmp_path / "twin", SHAPE | drafts.PLAIN, tensors)
    flags = f"--speculative-algorithm STANDALONE --speculative-draft-model-path {twin}"
    unforeseen = {"max_new_tokens": 40, "temperature": 0, "logit_bias": {"7": 100}}
    with Server(model, tmp_path, flags) as server:
        before = server.generate(prompt_of_words(rng, 9), 41)
        server.generate(prompt_of_words(rng, 9), None, sampling_params=unforeseen)
        after = server.generate(prompt_of_words(rng, 9), 220)
    assert set(accepted([before])) == {3}
    assert max(accepted([after])) > 0 and accepted([after])[0] > 60
    assert_greedy(Reference(model), [before, after], FLOAT32)


def test_a_checkpoint_with_one_stream_is_a_draft(tmp_path):
    """The draft is the target itself, so every chain is accepted."""
    model = drafts.write_target(tmp_path / "model", 1, scale_seq_position_scale=2)
    flags = f"--speculative-algorithm STANDALONE --speculative-draft-model-path {model}"
    with Server(model, tmp_path, flags, env=speculation.ALWAYS) as server:
        completions = [server.generate(prompt_of_words(random.Random(0), 9), 21)]
    assert_greedy(Reference(model), completions, FLOAT32)
    assert accepted(completions) == {3: 5}

"""4-bit KV through a real server, against a reference that rounds as it does."""

import json
import re

import pytest

from support import drafts, int4, parallel, scenarios, stored_pages, windows
from support.checkpoints import make_config, make_tensors, write_checkpoint, write_files
from support.colocated import SAVER, Colocated
from support.commands import scale_seq, write_qwen3
from support.launching import H100_MB, resolve
from support.parity import assert_matches, gap, random_prompt
from support.reference import Reference
from support.server import ADMIN, Server
from support.soak.plans import SOFTER
from support.stored_pages import PAGES, STORED, Store, prompt_named
from support.trainer import PROMPT, assert_accepted

STREAMS = 3  # its slots need padding
FLAGS = f"{int4.FLAG} --page-size 4 --chunked-prefill-size 32"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), STREAMS)


@pytest.fixture(scope="module")
def reference(model):
    return int4.round_kv(Reference(model))


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    flags = f"{FLAGS} {scenarios.SMALL_POOL} 320 {SAVER}"
    with Server(model, tmp_path_factory.mktemp("server"), flags, env=ADMIN) as server:
        yield server


@pytest.mark.parametrize("scenario", scenarios.ALL, ids=lambda scenario: scenario.__name__)
def test_matches_the_rounding_reference(server, reference, scenario):
    scenarios.check(scenario, server, reference, int4.ON_CPU)


def test_another_rounding_is_told_apart(server, model, rng):
    completions = scenarios.chunks(server, rng)
    other = int4.round_kv(Reference(model), int4.calibrate(Reference(model), context=64))
    for wrong in (Reference(model), other):
        assert gap(wrong, completions).mean > 3 * int4.ON_CPU.mean


def test_the_longest_prompt_is_the_pool_less_two_pages(server, reference, rng):
    assert server.longest_prompt == server.pool_tokens - 2 * 4
    completion = server.generate(random_prompt(rng, server.longest_prompt), 1)
    assert_matches(reference, [completion], int4.ON_CPU)


def test_doctor_prices_a_token_as_the_server_does(server, model):
    report = scale_seq("doctor", model, "--gpu-memory", 24, *int4.FLAG.split(), "--json").stdout
    priced = json.loads(report)["capacity"]["kv_bytes_per_token"]
    assert priced == int(re.search(r"(\d+) KV bytes a token", server.log)[1]) == 2 * 2 * 416


def test_verify_checks_it_and_gives_its_cost(server, model, reference, tmp_path):
    report = json.loads(scale_seq("verify", model, "--url", server.url, "--json").stdout)
    assert report["verdict"] == "match" and 1e-3 < report["cost"]["kl_divergence"] < 0.05
    # The tolerance is three times what `verify` finds by rounding, which is what the server does.
    found = max(phase["mean_gap"] for phase in report["phases"].values())
    assert report["tolerance"]["mean_gap"] == pytest.approx(3 * found, rel=0.05)
    other = write_checkpoint(tmp_path, STREAMS, seed=1)
    assert "MISMATCH" in scale_seq("verify", other, "--url", server.url, code=1).stdout


def test_the_basis_changes_only_when_all_kv_is_dropped(server, model, tmp_path, rng):
    trainer, first = Colocated(server, tmp_path, int4.ON_CPU), int4.calibrate(Reference(model))

    def check(tensors, bases=None):
        reference = int4.round_kv(Reference(trainer.save(tensors)), bases)
        assert_matches(reference, [server.generate(random_prompt(rng, 90), 4)], int4.ON_CPU)

    try:
        check(trainer.tensors(0))
        with trainer.session():
            assert_accepted(trainer.from_tensors(trainer.tensors(1), flush_cache=False))
        check(trainer.tensors(1), first)
        server.flush()
        check(trainer.tensors(1))
        before = server.log.count("calibrated 4-bit KV")
        trainer.verl_step(trainer.tensors(2))  # it flushes after each of its buckets
        check(trainer.tensors(2))
        server.flush()
        check(trainer.tensors(2))
        assert server.log.count("calibrated 4-bit KV") == before + 1
    finally:
        trainer.start_from(0)


def test_stored_pages_meet_only_their_own_format_and_basis(model, tmp_path):
    prompt, env = prompt_named("int4"), stored_pages.environment(tmp_path / "pages", "cpu")
    launches = [
        (int4.FLAG, None, 0),
        (int4.FLAG, None, STORED),
        (f"{int4.FLAG} --context-length 256", 256, 0),
        ("", None, 0),
    ]
    for flags, context, expected in launches:
        reference = Reference(model)
        if flags:
            int4.round_kv(reference, int4.calibrate(reference, context))
        flags += f" {stored_pages.FLAGS} --max-total-tokens 384"
        with Server(model, tmp_path, flags, env=env) as server:
            store = Store(server, tmp_path / "pages", int4.ON_CPU, reference)
            assert store.fetched(prompt) == expected
    assert len(store.files) == 3 * PAGES


@pytest.mark.short
def test_both_pools_of_a_model_with_a_window(tmp_path):
    model = write_checkpoint(tmp_path / "model", 2, **windows.window(23, 1, 0))
    reference = int4.round_kv(Reference(model))
    with Server(model, tmp_path, f"{FLAGS} {windows.TIGHT}", env=windows.OFTEN) as server:
        assert windows.pool_tokens(server)
        scenarios.check(scenarios.chunks, server, reference, int4.ON_CPU)


def test_a_draft_keeps_its_own_kv_unquantised(tmp_path):
    model = drafts.write_target_for("EAGLE3", tmp_path / "model", 2, **SOFTER)
    flags = f"{FLAGS} {drafts.prepare('EAGLE3', tmp_path / 'draft')} --speculative-algorithm EAGLE3"
    with Server(model, tmp_path, flags, env={"SGLANG_SCALE_SEQ_SPECULATE": "always"}) as server:
        completions = server.generate_batch([PROMPT, PROMPT[::3]], 40)
    assert_matches(int4.round_kv(Reference(model)), completions, int4.ON_CPU)
    assert all(each.meta["spec_verify_ct"] for each in completions)


def test_k_norm_with_a_few_large_channels_costs_no_more(tmp_path, rng):
    """As in Qwen3, where Q is small in them. The exact model is the same as without."""
    config, prompts = make_config(2), [random_prompt(rng, 150) for _ in range(4)]
    tensors, gains = make_tensors(config), {50: 64, 55: 16, 63: 128}
    plain = write_files(tmp_path / "plain", config, tensors)
    for name, tensor in tensors.items():
        power = {"k_norm": 1, "q_norm": -1}.get(name.split(".")[-2], 0)
        for channel, gain in gains.items() if power else ():
            tensor[[channel, channel + 64]] *= gain**power
    with Server(write_files(tmp_path / "large", config, tensors), tmp_path, FLAGS) as server:
        completions = server.generate_batch(prompts, 1)
    exact, rounded = Reference(plain), int4.round_kv(Reference(plain))
    usual = sum((exact.logprobs(p) - rounded.logprobs(p)).abs().mean() for p in prompts) / 4
    assert gap(exact, completions).mean < 1.2 * usual


@pytest.mark.slow
@pytest.mark.parametrize("tp_size", [2, 4])
def test_each_rank_calibrates_its_own_heads(model, reference, tmp_path, tp_size):
    """Four ranks share two KV heads, and each has its own basis for its own queries."""
    flags, env = f"{FLAGS} --tp-size {tp_size}", parallel.cpu_ranks(tp_size, tp_size)
    if tp_size == 4:
        reference = int4.round_kv(int4.with_a_kv_head_each(Reference(model)))
    with Server(model, tmp_path, flags, env=env) as server:
        scenarios.check(scenarios.prefix_hit, server, reference, int4.ON_CPU)


def test_what_is_refused(model, tmp_path):
    odd = write_checkpoint(tmp_path / "odd", 2, head_dim=96)
    for folder, flags, words in (
        (write_qwen3(tmp_path / "qwen3"), "", "only for"),
        (odd, "", "head_dim 96"),
        (model, "--pp-size 2", "--pp-size"),
    ):
        with pytest.raises(ValueError, match=words):
            resolve(folder, f"{int4.FLAG} {flags}")
    args = resolve(model, f"{int4.FLAG} --attention-backend flashinfer", gpu_mb=H100_MB)
    assert args.attention_backend == "fa3"

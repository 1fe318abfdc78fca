"""KV that mooncake moves from a prefill to a decode server gives the reference's answers."""

import random

import pytest

from support.checkpoints import write_checkpoint
from support.launching import H100_MB, resolve
from support.pairs import Pair
from support.parallel import cpu_ranks
from support.parity import FLOAT32, assert_matches, random_prompt
from support.reference import Reference

STREAMS, POOL, RESERVED = 4, 384, 16
FLAGS = (
    f"--page-size 4 --chunked-prefill-size 32 --max-total-tokens {POOL} "
    f"--num-reserved-decode-tokens {RESERVED}"
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), STREAMS)


@pytest.mark.parametrize("mode", ["prefill", "decode"])
@pytest.mark.parametrize(
    "option",
    [
        "--disaggregation-transfer-backend fake",
        "--disaggregation-transfer-backend nixl",
        "--disaggregation-decode-enable-radix-cache",
        "--optimistic-prefill-attempts 1",
        "--dp-size 2",
        "--pp-size 2",
        "--is-embedding",
        "--enable-hierarchical-cache",
        "--kv-cache-dtype fp8_e4m3",
    ],
)
def test_untested_options_are_refused(model, mode, option):
    with pytest.raises(SystemExit, match=f"{option.split()[0]} .*not supported(;| with --disagg)"):
        resolve(model, f"--disaggregation-mode {mode} {option}", gpu_mb=H100_MB)


def test_prefill_on_a_cpu_needs_the_plain_scheduler(model):
    with pytest.raises(SystemExit, match="add --disable-overlap-schedule"):
        resolve(model, "--disaggregation-mode prefill")


def test_a_retracted_request_is_parked_in_plain_tensors(model):
    field, decode = "disaggregation_decode_retraction_backup", "--disaggregation-mode decode"
    args = resolve(model, decode)
    if not hasattr(args, field):
        pytest.skip("this release has no other place for it")
    assert getattr(args, field) == "cpu_tensor"
    with pytest.raises(SystemExit, match="host_pool is not supported; use cpu_tensor"):
        resolve(model, f"{decode} --{field.replace('_', '-')} host_pool")


def test_staging_buffer_is_refused(model):
    with pytest.raises(SystemExit, match="STAGING_BUFFER is not supported"):
        resolve(model, "--disaggregation-mode decode", env={"SGLANG_DISAGG_STAGING_BUFFER": "1"})


@pytest.mark.parametrize(
    ("streams", "differences", "refused"),
    [
        (STREAMS, {"seed": 1}, False),
        (2, {}, True),
        (2, {"num_key_value_heads": 4}, True),  # slots of the same size
        (STREAMS, {"num_hidden_layers": 3}, True),
    ],
)
def test_servers_pair_only_if_their_slots_are_alike(model, tmp_path, streams, differences, refused):
    from sglang.srt.scale_seq.serving.pairing import layout

    other = write_checkpoint(tmp_path, streams, **differences)
    assert (layout(resolve(other)) != layout(resolve(model))) == refused


@pytest.mark.slow
def test_matches_the_reference(pair, model):
    pair.check(Reference(model), FLOAT32)


@pytest.mark.slow
def test_longest_prompt_is_served_and_the_next_refused(pair, model):
    """A decode server also needs its reserved tokens, or the request would wait for ever."""
    prompt = random_prompt(random.Random(1), pair.decode.longest_prompt)
    assert POOL - 2 * RESERVED < len(prompt) <= POOL - RESERVED
    assert_matches(Reference(model), [pair.generate(prompt, 2)], FLOAT32)
    assert pair.decode.post("/generate", pair.body([*prompt, 0], 2)).status_code == 400


@pytest.mark.slow
def test_unequal_tp_fails_the_request_and_not_the_server(pair_servers, pair, model):
    unequal = Pair(pair.prefill, pair_servers.decode(model, FLAGS, env=cpu_ranks(1)))
    for _ in range(2):
        response = unequal.decode.post("/generate", unequal.body([1, 2, 3], 4))
        assert not response.ok
        assert "prefill server has TP=2" in response.text
        assert "decode server has TP=1" in response.text
    unequal.decode.assert_idle()


@pytest.mark.slow
def test_retraction(pair, model):
    """The decode server parks a retracted request's slots in host memory."""
    rng = random.Random(2)
    completions = pair.generate_at_once([random_prompt(rng, 20 + i) for i in range(8)], 60)
    assert any(completion.meta["num_retractions"] for completion in completions)
    assert_matches(Reference(model), completions, FLOAT32)
    pair.decode.assert_idle()

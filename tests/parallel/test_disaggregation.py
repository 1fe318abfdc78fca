"""KV that mooncake moves from a prefill to a decode server gives the reference's answers."""

import random
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.checkpoints import write_checkpoint
from support.embeds import PLACEHOLDER, SoftClient
from support.in_flight import Running, slowed
from support.launching import H100_MB, resolve
from support.pairs import Pair
from support.parallel import cpu_ranks
from support.parity import FLOAT32, assert_matches, random_prompt
from support.reference import Reference
from support.router import Router, documented
from support.server import ADMIN, Completion
from support.sessions import open_session, refusal
from support.stock import write_plain_model

STREAMS, POOL, RESERVED = 4, 384, 16
BACKUP = "disaggregation_decode_retraction_backup"
FLAGS = (
    f"--page-size 4 --chunked-prefill-size 32 --max-total-tokens {POOL} "
    f"--num-reserved-decode-tokens {RESERVED}"
)
# Admission reserves 4,096 tokens of an output at most. This scales that down to the pool.
SHORT_RESERVE = {"SGLANG_CLIP_MAX_NEW_TOKENS_ESTIMATION": "8"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), STREAMS)


@pytest.fixture(scope="module")
def pair(pair_servers, model):
    flags, env = f"{FLAGS} --tp-size 2", cpu_ranks(2)
    prefill = pair_servers.prefill(model, flags, env=env)
    return Pair(prefill, pair_servers.decode(model, flags, env=env | SHORT_RESERVE | ADMIN))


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
    with pytest.raises(SystemExit, match=f"(?=.*{option.split()[0]}).*not supported"):
        resolve(model, f"--disaggregation-mode {mode} {option}", gpu_mb=H100_MB)


def test_prefill_on_a_cpu_needs_the_plain_scheduler(model):
    with pytest.raises(SystemExit, match="add --disable-overlap-schedule"):
        resolve(model, "--disaggregation-mode prefill")


def test_a_retracted_request_is_parked_in_plain_tensors(model):
    field, decode = BACKUP, "--disaggregation-mode decode"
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
    from sglang.srt.scale_seq.disaggregation.pairing import layout

    other = write_checkpoint(tmp_path, streams, **differences)
    assert (layout(resolve(other)) != layout(resolve(model))) == refused


@pytest.mark.slow
def test_matches_the_reference(pair, model):
    pair.check(Reference(model), FLOAT32)


@pytest.mark.slow
def test_behind_the_real_router(pair, model, tmp_path):
    flags, words = documented("--pd-disaggregation")
    assert flags == ["--disaggregation-mode prefill", "--disaggregation-mode decode"]
    rng = random.Random(3)
    prompts = [random_prompt(rng, length) for length in (2, 17, 70)]
    with Router(words, [pair.prefill, pair.decode], tmp_path) as front:
        completions = front.generate_at_once(prompts, 8)
    assert [len(c.logprobs) for c in completions] == [len(prompt) + 7 for prompt in prompts]
    assert_matches(Reference(model), completions, FLOAT32)
    assert pair.decode.metric("realtime_tokens_total", 'mode="prefill_compute"') == 0


@pytest.mark.slow
def test_input_embeds(pair):
    client, prompt = SoftClient(pair.prefill), random_prompt(random.Random(2), 41)
    fields = {"input_ids": None, "input_embeds": client.embeds(prompt)}
    completion = pair.generate([PLACEHOLDER] * len(prompt), 8, **fields)
    completion.prompt = client.reference.soften(prompt)
    assert_matches(client.reference, [completion], FLOAT32)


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
    unequal.decode.stop()


@pytest.mark.slow
def test_a_decode_server_for_a_plain_model_is_declined(pair_servers, pair, tmp_path):
    """It has none of our hooks, and would take the wide slots for its own."""
    flags = f"{FLAGS} --dtype float32 --attention-backend torch_native"
    if BACKUP in pair.decode.info:  # whose default for a plain model needs CUDA
        flags += f" --{BACKUP.replace('_', '-')} cpu_tensor"
    plain = write_plain_model(tmp_path, "qwen3")
    mixed = Pair(pair.prefill, pair_servers.decode(plain, flags, env=cpu_ranks(1)))
    assert not mixed.decode.post("/generate", mixed.body([1, 2, 3], 4)).ok
    assert "the decode server has another model" in mixed.decode.log
    mixed.decode.assert_idle()
    mixed.decode.stop()


@pytest.mark.slow
def test_a_session_s_turn_is_refused(pair):
    for server in (pair.prefill, pair.decode):
        assert "--disaggregation-mode" in refusal(server, [1, 2], id=open_session(server))


@pytest.mark.slow
def test_retraction(pair, model):
    """The decode server parks a retracted request's slots in host memory."""
    rng = random.Random(2)
    completions = pair.generate_at_once([random_prompt(rng, 20 + i) for i in range(8)], 60)
    assert any(completion.meta["num_retractions"] for completion in completions)
    assert_matches(Reference(model), completions, FLOAT32)
    pair.decode.assert_idle()


@pytest.mark.slow
def test_the_last_request_waits_for_the_slots_of_a_transfer(pair, model):
    """The second prompt reaches the prefill server late, and holds its slots until then."""
    rng = random.Random(3)
    # The first runs out of slots when it is too long to resume with its reserved tokens.
    long, late, logged = random_prompt(rng, 320), random_prompt(rng, 12), len(pair.decode.log)
    late_body, body = pair.body(late, 4, -1), pair.body(long, 56, -1)
    room = {field: value for field, value in body.items() if field.startswith("bootstrap")}
    with ThreadPoolExecutor(2) as pool:
        pool.submit(pair.prefill.post, "/generate", body)
        with slowed(pair.decode, 0.3):
            running = Running(pair.decode, long, 56, **room)
            decoded = pool.submit(pair.decode.post, "/generate", late_body)
            time.sleep(1)
        deadline = time.monotonic() + 120
        while not re.search("retracted_reqs: 1|aborted last", pair.decode.log[logged:]):
            assert time.monotonic() < deadline, "the pool never ran out"
            time.sleep(0.1)
        assert pair.prefill.post("/generate", late_body).ok
        completions = [running.result(), Completion.parse(late, decoded.result().json())]
    assert [len(completion.output) for completion in completions] == [56, 4]
    assert completions[0].meta["num_retractions"] == 1
    assert_matches(Reference(model), completions, FLOAT32)
    pair.decode.assert_idle()

"""The tolerances of `scale-seq verify`. sglang has only float32 on a CPU, so there the reference
plays the server: in real bfloat16, and with the FP8 rounding that the GPU tests hold it to."""

import json
import math

import pytest
import torch

from scale_seq.models import demo
from scale_seq.models.verify.server import Server
from support import fp8, quantised
from support.checkpoints import write_checkpoint
from support.commands import scale_seq
from support.reference import Reference, ShiftedPositions, SwappedStreams

SERVERS = {
    "bfloat16": {},
    "fp8 weights": {"quantization": "fp8"},
    "fp8 kv": {"kv_cache_dtype": "fp8_e4m3"},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), 4)


def in_precision(reference, info):
    frequencies = reference.model.model.rotary_emb.inv_freq
    reference.model.bfloat16()
    reference.model.model.rotary_emb.inv_freq = frequencies
    reference.tables = reference.tables.bfloat16()
    if "quantization" in info:
        fp8.round_weights(reference)
    if "kv_cache_dtype" in info:
        fp8.round_kv(reference, torch.float8_e4m3fn, queries_too=True)
    return reference


@torch.no_grad()
def generate(reference, body):
    """The new tokens are the prompt's first ones again, which spares a pass for each."""
    prompt, start = body["input_ids"], body["logprob_start_len"]
    ids = prompt + prompt[: body["sampling_params"]["max_new_tokens"]]
    rows = reference.model.lm_head(reference.states(ids)).float().log_softmax(-1)
    own = [[rows[p - 1, ids[p]].item(), ids[p]] for p in range(len(ids))]
    values, indices = rows.roll(1, 0).topk(body["top_logprobs_num"])
    top = [
        list(zip(*row, strict=True)) for row in zip(values.tolist(), indices.tolist(), strict=True)
    ]
    return {
        "cached_tokens": start,
        "input_token_logprobs": own[start : len(prompt)],
        "input_top_logprobs": top[start : len(prompt)],
        "output_token_logprobs": own[len(prompt) :],
        "output_top_logprobs": top[len(prompt) :],
    }


@pytest.fixture
def verify(monkeypatch):
    def run(folder, reference, info, *flags, code, spoil=lambda meta: None):
        def ask(_server, route, body=None):
            if route == "/server_info":
                return {"max_req_input_len": 1000, "device": "cuda", "dtype": "auto", **info}
            assert route == "/generate"
            meta = generate(reference, body)
            spoil(meta)
            return {"meta_info": meta}

        monkeypatch.setattr(Server, "_ask", ask)
        printed = scale_seq("verify", folder, "--json", *flags, code=code).stdout
        print(printed)
        return json.loads(printed, parse_constant=pytest.fail)

    return run


@pytest.mark.parametrize("info", SERVERS.values(), ids=SERVERS)
def test_rounding_matches_and_swapped_streams_do_not(verify, folder, info):
    report = verify(folder, in_precision(Reference(folder), info), info, code=0)
    assert report["worst_gap"] > report["tolerance"]["worst_gap"] / 8
    verify(folder, in_precision(SwappedStreams(folder), info), info, code=1)


def test_a_quantised_checkpoint_is_held_to_its_kv_scales(verify, tmp_path):
    model = quantised.write(tmp_path / "model", quantised.FP8_MIX)
    info = {"quantization": "compressed-tensors", "kv_cache_dtype": "fp8_e4m3"}
    for scales, code in ((quantised.kv_scales, 0), (None, 1)):
        served = in_precision(Reference(quantised.plain_twin(model)), info)
        fp8.round_kv(served, quantised.E4M3, queries_too=True, scales=scales)
        assert verify(model, served, info, code=code)["notes"] == []


def test_a_server_is_held_to_the_precision_that_it_claims(verify, folder):
    verify(folder, in_precision(Reference(folder), {}), {"dtype": "float32"}, code=1)
    verify(folder, in_precision(Reference(folder), SERVERS["fp8 weights"]), {}, code=1)
    verify(folder, in_precision(ShiftedPositions(folder), {}), {}, code=1)


@pytest.mark.parametrize("value", [0.0, None, math.nan])
def test_one_wrong_decode_step_is_a_mismatch(verify, folder, value):
    def spoil(meta):
        if not meta["cached_tokens"]:
            meta["output_token_logprobs"][3][0] = value

    report = verify(folder, Reference(folder), {}, code=1, spoil=spoil)
    assert report["message"].startswith("MISMATCH in decode:")


@pytest.mark.parametrize(
    ("info", "code", "words"),
    [
        ({"scale_seq_streams": 4}, 0, "MATCH"),
        ({"scale_seq_streams": 2}, 1, "has n=2"),
        ({"quantization": "awq"}, 2, "--quantization awq"),
        ({"max_req_input_len": 9}, 0, "MATCH"),
        ({"max_req_input_len": 8}, 2, "Raise its --max-total-tokens"),
        ({"max_req_input_len": None}, 2, "not of a router"),
        ({"disaggregation_mode": "decode"}, 2, "disaggregated"),
    ],
)
def test_what_the_server_says_of_itself(verify, folder, info, code, words):
    assert words in verify(folder, Reference(folder), info, code=code)["message"]


def test_an_answer_without_scores_is_no_verdict(verify, folder):
    report = verify(
        folder, Reference(folder), {}, code=2, spoil=lambda meta: meta["input_top_logprobs"].pop()
    )
    assert "did not score every token" in report["message"]


@pytest.mark.slow
def test_a_real_model_in_bfloat16_matches(verify, tmp_path):
    """Its rounding is far above the tiny checkpoints', which a fixed tolerance could not serve."""
    demo.build_demo_model(tmp_path / "demo", 2)
    served = in_precision(Reference(tmp_path / "demo"), {})
    assert verify(tmp_path / "demo", served, {}, "--tokens", 64, code=0)["worst_gap"] > 0.1

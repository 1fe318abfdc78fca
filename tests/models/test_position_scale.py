"""RoPE's fields and the context mean for an expanded model what they mean for its source."""

import json

import pytest
import torch
from scale_seq.models.rules.checkpoint import check_config
from transformers import AutoConfig, Qwen3Config
from transformers.models.qwen3.modeling_qwen3 import Qwen3RotaryEmbedding

from support import loading
from support.commands import edit_config, load, prompts, read_config, scale_seq, write_qwen3
from support.folders import LINEAR, YARN, doctor, overriding
from support.parity import FLOAT32, assert_close, assert_matches
from support.reference import Reference
from support.released import Released
from support.server import Server

STREAMS, TOKENS = 4, torch.tensor([0, 1, 2, 700, 2047])
PLAIN = {"rope_type": "default", "rope_theta": 10.0}


def expand(source, folder, *options):
    scale_seq("expand", source, folder, "--streams", STREAMS, *options)
    return folder


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_qwen3(tmp_path_factory.mktemp("source") / "qwen3")


@pytest.fixture(scope="module", autouse=True)
def rank(source):
    with loading.single_rank(expand(source, source.parent / "n4"), source.parent):
        yield


@pytest.fixture
def old(source, tmp_path):
    """As version 0.2.0 expanded it."""
    folder = tmp_path / "old"
    Released("0.2.0", tmp_path / "0.2.0").run("expand", source, folder, "--streams", STREAMS)
    return folder


def assert_turns_as_the_source(folder, scaling, context, flags=""):
    """A row turns as the plain model does at the row's position over n, which may be a fraction."""
    plain = Qwen3Config(head_dim=128, max_position_embeddings=2048, rope_parameters=PLAIN | scaling)
    rows = (TOKENS[:, None] * STREAMS + torch.arange(STREAMS)).view(1, -1)
    cos, sin = Qwen3RotaryEmbedding(plain)(torch.zeros(1), rows / STREAMS)
    served, config = loading.load(folder, flags)
    expected = torch.stack([cos[0], sin[0]], dim=-1)[:, :64]
    torch.testing.assert_close(served.model.rotations(TOKENS), expected, atol=3e-4, rtol=0)
    assert config.context_len == context
    if not flags:
        ours = load(folder).model.rotary_emb(torch.zeros(1), rows)
        torch.testing.assert_close(ours, (cos, sin), atol=3e-4, rtol=0)
        assert doctor(folder).model["context_tokens"] == context


@pytest.mark.parametrize(
    ("settings", "scaling", "context"),
    [
        ({}, {}, 2048),
        ({"seq_length": 1024}, {}, 1024),
        ({"rope_parameters": PLAIN | LINEAR}, LINEAR, 4096),
        ({"rope_parameters": PLAIN | YARN}, YARN, 2048),
        ({"rope_parameters": None, "rope_theta": 10, "rope_scaling": YARN}, YARN, 2048),
    ],
    ids=str,
)
def test_expand_keeps_the_sources_fields(tmp_path, settings, scaling, context):
    edit_config(source := write_qwen3(tmp_path / "qwen3"), **settings)
    folder = expand(source, tmp_path / "n4")
    assert_turns_as_the_source(folder, scaling, context)
    assert (
        AutoConfig.from_pretrained(folder, trust_remote_code=True).max_position_embeddings == 2048
    )


def test_yarn_is_added_as_for_any_qwen3(source, tmp_path):
    folder = expand(source, tmp_path / "n4")
    assert_turns_as_the_source(folder, YARN, 2048, overriding(rope_scaling=YARN))
    edit_config(folder, rope_scaling=YARN)
    assert_turns_as_the_source(folder, YARN, 2048)


def test_verify_follows_the_servers_yarn(source, tmp_path):
    folder, clean = expand(source, tmp_path / "n4"), expand(source, tmp_path / "clean")
    edit_config(clean, rope_parameters=PLAIN | YARN)
    block = json.dumps({"rope_scaling": YARN}, separators=(",", ":"))
    with Server(folder, tmp_path, f"--json-model-override-args {block}") as server:
        assert_matches(Reference(clean), [server.generate(prompts(50)[0], 4)], FLOAT32)
        for model in (folder, clean):
            scale_seq("verify", model, "--url", server.url)


def test_an_older_server_refuses_the_field(source, tmp_path):
    earlier = Released("0.2.0", tmp_path / "0.2.0")
    assert "scale_seq_position_scale" in earlier.run("doctor", source.parent / "n4", code=1)


def test_an_earlier_expansion_answers_as_it_did_and_converts(old, source, tmp_path):
    assert read_config(old)["rope_scaling"] == {"rope_type": "linear", "factor": STREAMS}
    assert_turns_as_the_source(old, {}, 2048)
    assert_turns_as_the_source(old, YARN, 2048, overriding(rope_scaling=YARN))
    new = expand(old, tmp_path / "new")
    assert check_config(read_config(new)) == check_config(read_config(source.parent / "n4"))
    [ids] = prompts(30)
    with torch.no_grad():
        found = load(old)(torch.tensor([ids])).logits[0].log_softmax(-1)
    assert_close(found, Reference(new).distributions(ids))


def test_yarn_written_over_an_earlier_scale_names_the_conversion(old, tmp_path):
    edit_config(old, rope_scaling=YARN)
    command = "--streams 4 --position-scale 4"
    assert command in str(doctor(old))
    for loader in (loading.load, load):
        with pytest.raises(ValueError, match="scale-seq expand .* NEW --streams 4"):
            loader(old)
    assert_turns_as_the_source(expand(old, tmp_path / "new", "--position-scale", 4), YARN, 2048)

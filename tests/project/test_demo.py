"""The demo model: the conversion on a tiny Llama, and what it does to the folder it is given."""

import json

import pytest
import torch
from safetensors.torch import load_file
from scale_seq.models.rules.checkpoint import check_config
from transformers import LlamaConfig, LlamaForCausalLM, Qwen3Config, Qwen3ForCausalLM

from scale_seq.errors import ToolError
from scale_seq.models import demo, download, shards
from scale_seq.models.expand import expand
from scale_seq.models.modeling_qwen3_scale_seq import Qwen3ScaleSeqForCausalLM
from support.commands import contents, read_config

THETA = 100_000.0
# What version 0.1 wrote for the tiny Llama, with two streams.
CONFIG_OF_0_1 = {
    "architectures": ["Qwen3ScaleSeqForCausalLM"],
    "model_type": "qwen3_scale_seq",
    "converted_from": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "scale_seq_times": 1,
    "head_dim": 8,
    "rope_scaling": {"rope_type": "linear", "factor": 2.0},
    "max_position_embeddings": 1024,
    "torch_dtype": "bfloat16",
    "bos_token_id": 1,
    "eos_token_id": 2,
    "hidden_act": "silu",
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    "num_key_value_heads": 2,
    "pad_token_id": None,
    "rms_norm_eps": 1e-5,
    "rope_theta": THETA,
    "tie_word_embeddings": True,
    "vocab_size": 64,
}


@pytest.fixture
def llama(tmp_path, monkeypatch):
    """A tiny model that stands in for the download."""
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        rms_norm_eps=1e-5,
        rope_theta=THETA,
        tie_word_embeddings=True,
        initializer_range=0.2,
    )
    source = tmp_path / "source"
    LlamaForCausalLM(config).bfloat16().save_pretrained(source)
    settings = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(settings | {"rope_theta": THETA}))
    for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
        (source / name).write_text("{}")
    monkeypatch.setattr(download, "snapshot_download", lambda *_, **__: str(source))
    return LlamaForCausalLM.from_pretrained(source, dtype=torch.float32)


@torch.no_grad()
def test_one_stream_computes_what_the_llama_does(llama, tmp_path):
    folder = tmp_path / "demo"
    demo.build_demo_model(folder, 1)
    settings = json.loads((folder / "config.json").read_text())
    config = Qwen3Config(**settings | {"model_type": "qwen3"})
    qwen = Qwen3ForCausalLM.from_pretrained(folder, config=config, dtype=torch.float32)
    ids = torch.randint(64, (1, 40))
    expected = llama(ids).logits
    assert (qwen(ids).logits - expected).abs().max() < 0.02 * expected.abs().max()


def test_every_stream_gets_the_table_and_rope_is_stretched(llama, tmp_path):
    demo.build_demo_model(tmp_path / "demo", 4)
    config = json.loads((tmp_path / "demo/config.json").read_text())
    assert config["architectures"] == ["Qwen3ScaleSeqForCausalLM"]
    assert config["model_type"] == "qwen3_scale_seq" and "AutoConfig" in config["auto_map"]
    assert (config["scale_seq_times"], config["scale_seq_position_scale"]) == (3, 4)
    assert config["max_position_embeddings"] == llama.config.max_position_embeddings
    weights = load_file(tmp_path / "demo/model.safetensors")
    extra = sorted(name for name in weights if "scale_seq" in name)
    assert extra == [f"model.scale_seq_embed_tokens_list.{i}.weight" for i in range(3)]
    assert all(torch.equal(weights[name], weights["model.embed_tokens.weight"]) for name in extra)


def test_building_again_needs_no_download_and_changes_nothing(llama, tmp_path, monkeypatch):
    (tmp_path / "demo").mkdir()
    demo.build_demo_model(tmp_path / "demo", 2)
    before = contents(tmp_path)
    monkeypatch.delattr(download, "snapshot_download")
    demo.build_demo_model(tmp_path / "demo", 2)
    with pytest.raises(ToolError, match="with 2 streams, not 4"):
        demo.build_demo_model(tmp_path / "demo", 4)
    assert contents(tmp_path) == before
    (tmp_path / "demo/model.safetensors").unlink()
    with pytest.raises(ToolError, match="lost files"):
        demo.build_demo_model(tmp_path / "demo", 2)


def test_a_demo_of_version_0_1_is_left_alone(llama, tmp_path, monkeypatch):
    """It has no model code. The class reads it all the same, and `expand` adds the code."""
    folder = tmp_path / "demo"
    demo.build_demo_model(folder, 2)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(CONFIG_OF_0_1))
    (folder / "modeling_qwen3_scale_seq.py").unlink()
    before = contents(tmp_path)
    monkeypatch.delattr(download, "snapshot_download")
    demo.build_demo_model(folder, 2)
    assert contents(tmp_path) == before
    assert Qwen3ScaleSeqForCausalLM.from_pretrained(folder).model.num_streams == 2
    expand(str(folder), tmp_path / "copy", 2)
    assert check_config(read_config(tmp_path / "copy")) == check_config(config)
    assert (tmp_path / "copy/modeling_qwen3_scale_seq.py").is_file()


@pytest.mark.parametrize("name", ["source", "source/config.json"])
def test_other_files_are_never_overwritten(llama, tmp_path, name):
    before = contents(tmp_path)
    with pytest.raises(ToolError, match="something other than the demo model"):
        demo.build_demo_model(tmp_path / name, 2)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("module", "step", "fault", "raised"),
    [
        (download, "snapshot_download", ConnectionError("no route"), ToolError),
        (demo, "save_file", KeyboardInterrupt(), KeyboardInterrupt),
        (shards, "save_file", KeyboardInterrupt(), KeyboardInterrupt),
    ],
)
def test_a_build_that_stops_leaves_nothing(
    llama, tmp_path, monkeypatch, module, step, fault, raised
):
    def fail(*_, **__):
        raise fault

    before = contents(tmp_path)
    monkeypatch.setattr(module, step, fail)
    with pytest.raises(raised):
        demo.build_demo_model(tmp_path / "demo", 2)
    assert contents(tmp_path) == before


def test_a_partial_download_is_named(llama, tmp_path):
    (tmp_path / "source/model.safetensors").unlink()
    with pytest.raises(ToolError, match="Could not download model.safetensors"):
        demo.build_demo_model(tmp_path / "demo", 2)

"""doctor, on checkpoints that hold real headers over zeros, and with a scripted nvidia-smi."""

import json
import math
import os
from dataclasses import replace

import pytest

from scale_seq.errors import ToolError
from scale_seq.models import capacity
from scale_seq.models.model_config import ModelConfig, read_model_config
from scale_seq.models.tensors import check_tensors
from scale_seq.stack.series import Stack
from tool.helpers import scale_seq, write_files

CONFIG = {
    "architectures": ["Qwen3ScaleSeqForCausalLM"],
    "model_type": "qwen3_scale_seq",
    "scale_seq_times": 2,
    "num_hidden_layers": 1,
    "hidden_size": 8,
    "intermediate_size": 12,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "vocab_size": 10,
}
TABLE = "model.scale_seq_embed_tokens_list.{}.weight"
TENSORS = {
    "model.embed_tokens.weight": [10, 8],
    TABLE.format(0): [10, 8],
    TABLE.format(1): [10, 8],
    "model.layers.0.self_attn.q_proj.weight": [256, 8],
    "model.layers.0.self_attn.k_proj.weight": [128, 8],
    "model.layers.0.self_attn.v_proj.weight": [128, 8],
    "model.layers.0.self_attn.o_proj.weight": [8, 256],
    "model.layers.0.self_attn.q_norm.weight": [64],
    "model.layers.0.self_attn.k_norm.weight": [64],
    "model.layers.0.mlp.gate_proj.weight": [12, 8],
    "model.layers.0.mlp.up_proj.weight": [12, 8],
    "model.layers.0.mlp.down_proj.weight": [8, 12],
    "model.layers.0.input_layernorm.weight": [8],
    "model.layers.0.post_attention_layernorm.weight": [8],
    "model.norm.weight": [8],
    "lm_head.weight": [10, 8],
}
SHAPE_8B = ModelConfig(8, 36, 4096, 12288, 32, 8, 128, 151_936, 131_072)


def safetensors(shapes):
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + bytes(end)


def save(folder, config=None, tensors=None):
    """A checkpoint with some changes. A value of None removes the key or the tensor."""
    config = {k: v for k, v in {**CONFIG, **(config or {})}.items() if v is not None}
    shapes = {k: v for k, v in {**TENSORS, **(tensors or {})}.items() if v is not None}
    write_files(
        folder, {"config.json": json.dumps(config), "model.safetensors": safetensors(shapes)}
    )
    return folder


def check(folder):
    return check_tensors(folder, read_model_config(folder))


def machine(tmp_path, answer):
    """Variables for a machine whose nvidia-smi prints `answer`."""
    write_files(tmp_path, {"bin/nvidia-smi": f"#!/bin/sh\necho '{answer}'\n"})
    (tmp_path / "bin/nvidia-smi").chmod(0o755)
    return {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": "0"}


@pytest.mark.parametrize(
    ("config", "tensors", "num_tensors"),
    [
        ({"model_type": "qwen3", "scale_seq_times": 2.0}, {}, 16),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 4}}, {}, 16),
        ({"tie_word_embeddings": True}, {}, 16),
        ({"tie_word_embeddings": True}, {"lm_head.weight": None}, 15),
        ({"scale_seq_times": 0}, {TABLE.format(0): None, TABLE.format(1): None}, 14),
    ],
)
def test_good_checkpoints(tmp_path, config, tensors, num_tensors):
    assert check(save(tmp_path, config, tensors)) == num_tensors


@pytest.mark.parametrize(
    ("config", "tensors", "cause"),
    [
        ({}, {TABLE.format(1): None}, f"lacks {TABLE.format(1)}"),
        ({}, {TABLE.format(2): [10, 8]}, f"surplus {TABLE.format(2)}"),
        ({}, {TABLE.format(0): [9, 8]}, f"{TABLE.format(0)} of shape [9, 8], not [10, 8]"),
        ({}, {"lm_head.weight": None}, "lacks lm_head.weight"),
        ({"architectures": ["Qwen3ForCausalLM"]}, {}, "needs ['Qwen3ScaleSeqForCausalLM']"),
        ({"rope_scaling": {"type": "dynamic"}}, {}, "RoPE of type 'dynamic'"),
        ({"use_sliding_window": True, "max_window_layers": 0}, {}, "sliding-window"),
        ({"quantization_config": {"quant_method": "fp8"}}, {}, "quantised weights"),
        *(
            ({"scale_seq_times": value}, {}, "whole number from 0 to 63")
            for value in (None, -1, 1.5, 64, "2", True)
        ),
    ],
)
def test_bad_checkpoints_name_the_cause(tmp_path, config, tensors, cause):
    with pytest.raises(ToolError) as error:
        check(save(tmp_path, config, tensors))
    assert cause in str(error.value)


@pytest.mark.parametrize("kept_bytes", [0, 100, -1])
def test_cut_off_file(tmp_path, kept_bytes):
    write_files(save(tmp_path), {"model.safetensors": safetensors(TENSORS)[:kept_bytes]})
    with pytest.raises(ToolError, match="model.safetensors .*cut off"):
        check(tmp_path)


def test_shards_with_an_index_and_a_config_saved_on_windows(tmp_path):
    shards = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(TENSORS)}
    files = {
        s: safetensors({n: TENSORS[n] for n in shards if shards[n] == s}) for s in shards.values()
    }
    files["model.safetensors.index.json"] = json.dumps({"weight_map": shards})
    files["config.json"] = json.dumps(CONFIG, indent=2).replace("\n", "\r\n")
    write_files(tmp_path, files)
    assert check(tmp_path) == 16
    (tmp_path / "part-1.safetensors").unlink()
    with pytest.raises(ToolError, match="part-1.safetensors is missing"):
        check(tmp_path)


def test_byte_order_mark_is_named(tmp_path):
    write_files(save(tmp_path), {"config.json": "\ufeff" + json.dumps(CONFIG)})
    with pytest.raises(ToolError, match="byte-order mark"):
        check(tmp_path)


def test_sizes_of_the_8b_shape():
    assert capacity.kv_bytes_per_token(SHAPE_8B) == 8 * 147_456
    table_bytes = 2 * 151_936 * 4096
    assert capacity.gpu_weight_bytes(SHAPE_8B) + table_bytes == 2 * 8_190_735_360  # Qwen3-8B.
    assert capacity.host_table_bytes(SHAPE_8B) == 8 * table_bytes
    assert capacity.host_table_bytes(replace(SHAPE_8B, tied_head=True)) == 8 * table_bytes
    assert capacity.estimate_pool_tokens(SHAPE_8B, 16) == 0
    at_n8, at_n2 = (
        capacity.estimate_pool_tokens(replace(SHAPE_8B, num_streams=n), 80) for n in (8, 2)
    )
    assert at_n8 == pytest.approx((80 - 13.5 - 14.1) * 1024 / 1.125, rel=0.03)
    assert at_n2 == pytest.approx(4 * at_n8, abs=4)


def test_gpu_machine_from_stock_to_ready(tmp_path, package):
    gpu = machine(tmp_path, "NVIDIA H100 80GB HBM3, 81559, 9.0, 580.65.06")
    doctor = ("doctor", save(tmp_path / "my model"), "--target", package)
    output = scale_seq(*doctor, code=1, **gpu)
    assert "FAIL  stack     not applied" in output
    assert "FAIL  kernels   sglang-kernel is not installed" in output

    scale_seq("apply", package)
    for name, version in (pin.split("==") for pin in Stack().release().kernels):
        record = f"{name.replace('-', '_')}-{version}.dist-info/METADATA"
        write_files(package.parent, {record: f"Name: {name}\nVersion: {version}+cu130\n"})
    output = scale_seq(*doctor, **gpu)
    assert "tokens fit in 79.6 GiB, at 1,536 KV bytes a token" in output and "warn" not in output
    assert f"--model-path '{tmp_path / 'my model'}'\n" in output


def test_heads_that_no_gpu_backend_takes(tmp_path, package):
    scale_seq("apply", package)
    norms = {f"model.layers.0.self_attn.{name}_norm.weight": [32] for name in "qk"}
    heads = {"head_dim": 32, "num_attention_heads": 8, "num_key_value_heads": 4}
    doctor = ("doctor", save(tmp_path / "model", heads, norms), "--target", package)
    assert "Launch with" in scale_seq(*doctor, CUDA_VISIBLE_DEVICES="")
    output = scale_seq(*doctor, "--gpu-memory", "80", code=1, CUDA_VISIBLE_DEVICES="")
    assert "head_dim is 32" in output and "Launch with" not in output


def test_cpu_machine_and_a_hub_cache_of_symlinks(tmp_path, package):
    scale_seq("apply", package)
    cached = tmp_path / "hub/models--org--name"
    write_files(cached, {"refs/main": "abc"})
    (cached / "snapshots/abc").mkdir(parents=True)
    for blob in save(cached / "blobs").iterdir():
        (cached / "snapshots/abc" / blob.name).symlink_to(blob)
    cpu = {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_CACHE": tmp_path / "hub"}
    assert "org/name --device cpu" in scale_seq("doctor", "org/name", "--target", package, **cpu)
    output = scale_seq("doctor", "org/other", "--target", package, code=1, **cpu)
    assert "neither a folder nor a model" in output


def test_every_fault_is_listed_at_once(tmp_path):
    broken = machine(tmp_path, "NVIDIA-SMI has failed")
    output = scale_seq("doctor", tmp_path, "--target", tmp_path, code=1, **broken)
    assert [line.split()[:2] for line in output.splitlines()] == [
        ["FAIL", "gpu"],
        ["FAIL", "sglang"],
        ["FAIL", "model"],
    ]

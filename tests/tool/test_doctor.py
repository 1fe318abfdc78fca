"""doctor, on checkpoints that hold real headers over zeros, and with a scripted nvidia-smi."""

import json
import math
import os
from dataclasses import replace

import pytest

from benchmarks.shapes import QWEN3_8B
from scale_seq.errors import ToolError
from scale_seq.models import capacity
from scale_seq.models.capacity import Flags
from scale_seq.models.checks import NUMPY, count_tensors, read_config, reporting
from scale_seq.models.rules import checkpoint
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
    "rope_scaling": {"rope_type": "linear", "factor": 3},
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
SHAPE_8B = checkpoint.check_config(
    CONFIG
    | {
        "scale_seq_times": 7,
        "num_hidden_layers": 36,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "vocab_size": 151_936,
    }
)
BENCHMARK = Flags(mem_fraction_static=0.82)
# A machine that has only this package.
BARE = """
import sys
sys.modules.update(sglang=None, torch=None, transformers=None)
from scale_seq.errors import ToolError
from scale_seq.install import target
def find_none(path):
    raise ToolError("sglang is not installed.")
target.find_target = find_none
"""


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
    files = {"config.json": json.dumps(config), "model.safetensors": safetensors(shapes)}
    write_files(folder, files | {"tokenizer.json": '{"model": {}}'})
    return folder


def check(folder):
    with reporting():
        return count_tensors(checkpoint.check_weights(folder, read_config(folder), NUMPY))


def pool_tokens(config, card_gib, flags=capacity.DEFAULTS):
    return capacity.Estimate(config, capacity.Host(card_gib), flags).pool_tokens


def machine(tmp_path, answer):
    """Variables for a machine whose nvidia-smi prints `answer`."""
    write_files(tmp_path, {"bin/nvidia-smi": f"#!/bin/sh\necho '{answer}'\n"})
    (tmp_path / "bin/nvidia-smi").chmod(0o755)
    return {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": "0"}


@pytest.mark.parametrize(
    ("config", "tensors", "num_tensors"),
    [
        ({"model_type": "qwen3", "scale_seq_times": 2.0}, {}, 16),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 4}}, {}, 16),
        ({"tie_word_embeddings": True}, {}, 16),
        ({"tie_word_embeddings": True}, {"lm_head.weight": None}, 15),
        ({"scale_seq_times": 0}, {TABLE.format(0): None, TABLE.format(1): None}, 14),
    ],
)
def test_good_checkpoints(tmp_path, config, tensors, num_tensors):
    assert check(save(tmp_path, config, tensors)) == num_tensors


def test_shards_with_an_index_and_a_config_saved_on_windows(tmp_path):
    shards = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(TENSORS)}
    files = {
        s: safetensors({n: TENSORS[n] for n in shards if shards[n] == s}) for s in shards.values()
    }
    files["model.safetensors.index.json"] = json.dumps({"weight_map": shards})
    files["config.json"] = "\ufeff" + json.dumps(CONFIG, indent=2).replace("\n", "\r\n")
    write_files(tmp_path, files)
    assert check(tmp_path) == 16
    (tmp_path / "part-1.safetensors").unlink()
    with pytest.raises(ToolError, match="part-1.safetensors.*missing"):
        check(tmp_path)


def test_sizes_of_the_8b_shape():
    assert capacity.kv_bytes_per_token(SHAPE_8B) == 8 * 147_456
    table_bytes = 2 * 151_936 * 4096
    assert capacity.gpu_weight_bytes(SHAPE_8B) + table_bytes == 2 * 8_190_735_360  # Qwen3-8B.
    assert capacity.host_table_bytes(SHAPE_8B) == 8 * table_bytes
    assert capacity.host_table_bytes(replace(SHAPE_8B, tie_word_embeddings=True)) == 8 * table_bytes
    assert pool_tokens(SHAPE_8B, 16) == 0


@pytest.mark.parametrize(
    ("streams", "flags", "measured"),
    [
        (8, Flags(), 46_656),
        (8, BENCHMARK, 45_728),
        (4, BENCHMARK, 91_456),
        (2, BENCHMARK, 182_976),
        (8, replace(BENCHMARK, quantization="fp8", kv_cache_dtype="fp8_e4m3"), 102_736),
    ],
)
def test_pools_measured_on_an_h100(streams, flags, measured):
    shape = replace(SHAPE_8B, scale_seq_times=streams - 1)
    estimate = pool_tokens(shape, 81_559 / 1024, flags)
    assert estimate == pytest.approx(measured, rel=0.01)


def test_cards_share_weights_and_kv_heads():
    one_card = capacity.gpu_weight_bytes(SHAPE_8B)
    assert capacity.gpu_weight_bytes(SHAPE_8B, Flags(tp_size=4)) == pytest.approx(
        one_card / 4, 1e-3
    )
    kv_bytes = [capacity.kv_bytes_per_token(SHAPE_8B, Flags(tp_size=size)) for size in (2, 8, 16)]
    assert kv_bytes == [4 * 147_456, 147_456, 147_456]


def report(*args, code=0, **variables):
    output = scale_seq("doctor", *args, "--json", code=code, CUDA_VISIBLE_DEVICES="", **variables)
    return json.loads(output)


@pytest.mark.parametrize("name", ["", "config.json"])
def test_a_config_alone_is_sized_without_sglang_or_torch(tmp_path, name):
    model = QWEN3_8B.write(tmp_path, 8) / name
    flags = "--context-length 8192 --kv-cache-dtype fp8_e4m3 --quantization fp8 --tp-size 2"
    found = report(model, "--gpu-memory", 80, *flags.split(), prelude=BARE)
    assert found["ok"] and found["launch_command"] is None
    assert found["model"] == {"streams": 8, "context_tokens": 8192}
    pool = pool_tokens(SHAPE_8B, 80, Flags(8192, "fp8_e4m3", "fp8", 2))
    assert found["capacity"]["pool_tokens"] == pool > 4 * 46_656
    assert found["capacity"]["full_contexts"] == pool // 8192


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--gpu-memory 80 --tp-size 3", "Use one of 1, 2, 4, 8, 16, 32"),
        ("--gpu-memory 80 --context-length 131073", "above the config's 131072"),
        ("--gpu-memory 16", "leave no KV pool"),
        ("--gpu-memory 15 --quantization fp8", "load in bfloat16"),
        ("--quantization fp8", "give --gpu-memory"),
    ],
)
def test_flags_that_the_server_would_refuse(tmp_path, flags, cause):
    found = report(QWEN3_8B.write(tmp_path, 8), *flags.split(), code=1, prelude=BARE)
    assert not found["ok"]
    assert any(cause in row["text"] for row in found["checks"] if row["level"] == "fail")


@pytest.mark.parametrize(
    ("scaling", "differ", "warns"),
    [(None, False, True), (None, True, False), (CONFIG["rope_scaling"], False, False)],
)
def test_copied_tables_with_unscaled_rope(tmp_path, scaling, differ, warns):
    file = save(tmp_path, {"rope_scaling": scaling}) / "model.safetensors"
    content = bytearray(file.read_bytes())
    first_table = 8 + int.from_bytes(content[:8], "little")
    content[first_table], content[first_table + 160] = differ, 2 * differ
    file.write_bytes(content)
    found = report(tmp_path, "--gpu-memory", 80, prelude=BARE)
    assert any("RoPE is unscaled" in row["text"] for row in found["checks"]) == warns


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


@pytest.mark.parametrize("variable", ["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"])
def test_cpu_machine_and_a_hub_cache_of_symlinks(tmp_path, monkeypatch, package, variable):
    monkeypatch.delenv("HF_HUB_CACHE", raising=False)
    scale_seq("apply", package)
    cached = tmp_path / "hub/models--org--name"
    write_files(cached, {"refs/main": "abc"})
    (cached / "snapshots/abc").mkdir(parents=True)
    for blob in save(cached / "blobs").iterdir():
        (cached / "snapshots/abc" / blob.name).symlink_to(blob)
    cpu = {"CUDA_VISIBLE_DEVICES": "", variable: tmp_path / "hub", "HF_HUB_OFFLINE": "1"}
    assert "org/name --device cpu" in scale_seq("doctor", "org/name", "--target", package, **cpu)
    output = scale_seq("doctor", "org/other", "--target", package, code=1, **cpu)
    assert "neither a folder nor a config.json" in output


def test_every_fault_is_listed_at_once(tmp_path):
    broken = machine(tmp_path, "NVIDIA-SMI has failed")
    output = scale_seq("doctor", tmp_path, "--target", tmp_path, code=1, **broken)
    assert [line.split()[:2] for line in output.splitlines()] == [
        ["FAIL", "gpu"],
        ["FAIL", "sglang"],
        ["FAIL", "model"],
    ]

"""`scale-seq draft` on the 8B shape. Run it with -s for each phase's tokens a second."""

import json
import math

import pytest
import torch

from benchmarks import shapes
from scale_seq.models.rules import checkpoint
from support import drafting
from support.checkpoints import write_tokenizer
from support.commands import read_config

pytestmark = pytest.mark.gpu_8b


def write_hollow_model(folder):
    """The server makes up its weights, so the file has holes but for what the trainer reads."""
    write_tokenizer(shapes.QWEN3_8B.write(folder, 8))
    header, end = {}, 0
    for name, shape in checkpoint.tensor_shapes(
        checkpoint.check_config(read_config(folder))
    ).items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
        for name in (checkpoint.FIRST_TABLE, checkpoint.HEAD, "model.norm.weight"):
            values = 0.02 * torch.randn(header[name]["shape"], device="cuda") + ("norm" in name)
            file.seek(8 + len(text) + header[name]["data_offsets"][0])
            file.write(values.bfloat16().view(torch.uint8).cpu().numpy())
    del values
    torch.cuda.empty_cache()
    return folder


def test_it_runs_to_its_end(tmp_path):
    model, out = write_hollow_model(tmp_path / "model"), tmp_path / "out"
    drafting.train(model, out, "--minutes", 3, "--", "--load-format", "dummy")
    record = drafting.record(out)
    assert record["trained_tokens"] > record["generated_tokens"] > 10_000
    assert read_config(out)["hidden_size"] == shapes.QWEN3_8B.hidden_size

"""Run the command in this process, and make the checkpoints that it starts from."""

import json
import os
import sys
from pathlib import Path

import torch
from click.testing import CliRunner
from safetensors.torch import load_file

from scale_seq.cli import main
from scale_seq.models.modeling_qwen3_scale_seq import Qwen3ScaleSeqForCausalLM
from support.checkpoints import BYTE_TOKENS, make_config, make_tensors, write_files

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "scale_seq"]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}


def environment():
    """In which `COMMAND` runs this checkout's code."""
    paths = filter(None, (str(ROOT / "scripts"), os.environ.get("PYTHONPATH")))
    return {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}


def scale_seq(*arguments, code=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def write_qwen3(folder, *, shards=1, without=(), **overrides):
    config = make_config(1, architectures=["Qwen3ForCausalLM"], model_type="qwen3") | overrides
    config = {
        key: value for key, value in config.items() if key not in ("scale_seq_times", *without)
    }
    return write_files(folder, config, make_tensors(config), shards)


def read_config(folder):
    return json.loads((folder / "config.json").read_text())


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(read_config(folder) | changes))


def read_tensors(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def load(folder, **options):
    return Qwen3ScaleSeqForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)


def prompts(*lengths):
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(BYTE_TOKENS, (size,), generator=generator).tolist() for size in lengths]


def pad(batch, side):
    def padded(rows):
        rows = [torch.tensor(row) for row in rows]
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side)

    return {"input_ids": padded(batch), "attention_mask": padded([1] * len(row) for row in batch)}

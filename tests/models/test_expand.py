"""What `scale-seq expand` makes, and from what."""

import json
import subprocess
import sys

import pytest
import torch
from transformers import AutoTokenizer

from scale_seq.models import demo
from scale_seq.models.source import open_source
from support.checkpoints import CHAT_TEMPLATE, table_name, write_checkpoint
from support.commands import (
    contents,
    edit_config,
    load,
    prompts,
    read_config,
    read_tensors,
    scale_seq,
    write_qwen3,
)
from support.parity import assert_close
from support.reference import Reference


def expand(source, folder, streams):
    return scale_seq("expand", source, folder, "--streams", streams)


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("tied", [False, True])
def test_the_tables_are_copies_and_the_rest_is_kept(tmp_path, shards, tied):
    source = write_qwen3(tmp_path / "qwen[3]", shards=shards, tie_word_embeddings=tied)
    (source / "generation_config.json").write_text('{"temperature": 0.6, "do_sample": true}')
    (source / "additional_chat_templates").mkdir()
    (source / "additional_chat_templates/tools.jinja").write_text("tools")
    (source / "optimizer.pt").write_text("of the source")
    before, folder = contents(source), tmp_path / "new/n4"
    assert "100%" in expand(source, folder, 4).stderr

    old, new = read_tensors(source), read_tensors(folder)
    expected = old | dict.fromkeys(map(table_name, range(4)), old[table_name(0)])
    torch.testing.assert_close(new, expected, rtol=0, atol=0)
    assert open_source(str(folder)).config.num_streams == 4  # by the server's rules
    assert contents(source) == before and not (folder / "optimizer.pt").exists()
    for name in ("generation_config.json", "tokenizer.json", "tokenizer_config.json"):
        assert (folder / name).read_bytes() == (source / name).read_bytes()
    templates = AutoTokenizer.from_pretrained(folder, trust_remote_code=False).chat_template
    assert templates == {"default": CHAT_TEMPLATE, "tools": "tools"}
    assert len({file.stat().st_mode for file in folder.glob("*.*")}) == 1
    assert [path.name for path in folder.parent.iterdir()] == ["n4"]


def test_growing_repeats_each_table_in_place(tmp_path):
    tensors = read_tensors(write_checkpoint(tmp_path / "n2", 2, shards=2))
    for old, origins in [(2, "011"), (2, "0011"), (4, "00001111"), (8, "00001111")]:
        n = len(origins)
        folder = tmp_path / (f"n{n}" if n > old else "copy")
        expand(tmp_path / f"n{old}", folder, n)
        grown, config = read_tensors(folder), read_config(folder)
        for stream, origin in enumerate(origins):
            assert grown[table_name(stream)].equal(tensors[table_name(int(origin))])
        assert config["scale_seq_position_scale"] == n / 2
        assert config["max_position_embeddings"] == 2048


WITHOUT_OUR_CODE = """
import json, sys
sys.modules["scale_seq"] = sys.modules["sglang"] = None
import torch
from transformers import AutoModelForCausalLM

folder, copy, ids = sys.argv[1:]
AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True).save_pretrained(copy)
model = AutoModelForCausalLM.from_pretrained(copy, trust_remote_code=True, dtype=torch.float32)
print(model(torch.tensor([json.loads(ids)])).logits[0].log_softmax(-1).tolist())
"""


def test_it_loads_saves_and_loads_again_without_our_code(tmp_path, monkeypatch):
    expand(write_checkpoint(tmp_path / "n2", 2), tmp_path / "n4", 4)
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    [ids] = prompts(9)
    command = [sys.executable, "-c", WITHOUT_OUR_CODE, "n4", "copy", json.dumps(ids)]
    printed = subprocess.check_output(command, cwd=tmp_path)
    assert_close(json.loads(printed), Reference(tmp_path / "n4").distributions(ids))


@pytest.mark.slow
@torch.no_grad()
def test_a_real_model_still_talks_as_it_grows(tmp_path):
    demo.build_demo_model(tmp_path / "n1", 1)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "n1", trust_remote_code=False)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    inputs = tokenizer.apply_chat_template(
        question, add_generation_prompt=True, return_tensors="pt"
    )

    def answer(folder):
        return tokenizer.decode(load(folder).generate(**inputs, max_new_tokens=8)[0, -8:])

    for n in (2, 4, 8):
        expand(tmp_path / f"n{n // 2}", tmp_path / f"n{n}", n)
        assert "France is Paris" in answer(tmp_path / f"n{n}")
    edit_config(tmp_path / "n4", scale_seq_position_scale=1)
    assert "Paris" not in answer(tmp_path / "n4")

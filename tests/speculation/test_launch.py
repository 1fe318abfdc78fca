"""Speculation's defaults and refusals, and the parts of it that need no server."""

import random

import pytest
import torch
from safetensors.torch import load_file

from benchmarks import shapes, specs
from benchmarks import speculation as benchmark
from support import drafts
from support.checkpoints import write_checkpoint
from support.launching import H100_MB, resolve

NGRAM = "--speculative-algorithm NGRAM"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), 8, num_hidden_layers=4)


def refusal(model, flags):
    with pytest.raises(SystemExit) as caught:
        resolve(model, f"--attention-backend fa3 {flags}", gpu_mb=H100_MB)
    assert "; " in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("algorithm", ["NGRAM", "STANDALONE", "EAGLE3"])
@pytest.mark.parametrize(
    ("flags", "tokens"),
    [
        ("", 4),
        ("--speculative-num-steps 5 --speculative-eagle-topk 1", 6),
        ("--speculative-num-draft-tokens 2 --speculative-ngram-max-bfs-breadth 1", 2),
        ("--quantization fp8 --speculative-draft-load-format dummy", 4),
    ],
)
def test_the_defaults_give_a_chain(model, tmp_path, algorithm, flags, tokens):
    flags += f" --attention-backend fa3 {drafts.prepare(algorithm, tmp_path)}"
    args = resolve(model, flags, gpu_mb=H100_MB)
    chain = (args.speculative_eagle_topk, args.speculative_num_steps + 1)
    assert (*chain, args.speculative_num_draft_tokens) == (1, tokens, tokens)
    assert (args.page_size, args.max_running_requests) == (16, 1024)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--speculative-algorithm DFLASH", "use NGRAM, STANDALONE, EAGLE3"),
        ("--speculative-algorithm EAGLE3", "add --speculative-draft-model-path"),
        (f"{NGRAM} --speculative-accept-threshold-acc 0.5", "--speculative-accept-threshold-acc"),
        (f"{NGRAM} --pp-size 2", "not supported with --pp-size;"),
    ],
)
def test_what_is_not_tested_is_refused(model, flags, words):
    assert words in refusal(model, flags)


@pytest.mark.parametrize(
    ("algorithm", "differences", "words"),
    [
        ("STANDALONE", {"vocab_size": 320}, "has vocab_size 320, and this model needs 301"),
        ("STANDALONE", {"architectures": ["Qwen2ForCausalLM"]}, "takes a Qwen3ForCausalLM"),
        ("EAGLE3", {"hidden_size": 64}, "has hidden_size 64, and this model needs 128"),
        ("EAGLE3", {"num_hidden_layers": 2}, "has num_hidden_layers 2"),
        ("EAGLE3", {"speculators": {"embed_requires_grad": True}}, "has embed_requires_grad True"),
        ("EAGLE3", {"speculators": {"speculators_model_type": "dflash"}}, "is dflash, and EAGLE3"),
        ("EAGLE3", {"speculators": {"transformer_layer_config": {"head_dim": "x"}}}, "cannot be"),
        ("EAGLE3", {"draft_vocab_size": 50}, "has lm_head.weight of shape [60, 128]"),
        (
            "EAGLE3",
            {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 17, 32]}},
            "layers [2, 18, 33], and this model has 4",
        ),
    ],
)
def test_a_draft_that_does_not_fit_is_refused(model, tmp_path, algorithm, differences, words):
    line = refusal(model, drafts.prepare(algorithm, tmp_path, **differences))
    assert f"the draft {tmp_path} " in line
    assert words in line


def test_the_benchmarks_servers_start_and_are_compared(model, tmp_path):
    shape = shapes.QWEN3_8B.write(tmp_path / "shape", 8)
    servers = benchmark.list_servers(specs.parse_server("ours", 8), tmp_path)
    for server in servers[::2]:
        args = resolve(shape, f"--attention-backend fa3 {' '.join(server.flags)}", gpu_mb=H100_MB)
        assert (args.speculative_algorithm or "plain") == server.name
    values = {"plain": 5, "NGRAM-always": 6, "NGRAM": 4}
    outcomes = [
        {
            "name": name,
            "workloads": {w: {"status": "ok", "values": [v]} for w in ("pool", "step-1")},
        }
        for name, v in values.items()
    ]
    row = "| NGRAM | 0.80 (target 0.93) | 1.20 (target 1.20) | none (target 1.20) |"
    assert row in benchmark.report({"servers": outcomes})


def test_a_drafts_files(model, tmp_path):
    """Published EAGLE3 drafts often come as pytorch_model.bin."""
    flags, file = drafts.prepare("EAGLE3", tmp_path), tmp_path / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    file.write_bytes(file.read_bytes()[:-9])
    assert "has a damaged file" in refusal(model, flags)
    file.unlink()
    assert "lacks fc.weight" in refusal(model, flags)
    torch.save(tensors, tmp_path / "pytorch_model.bin")
    assert resolve(model, flags).speculative_algorithm == "EAGLE3"


def test_a_drafts_pool_is_priced_at_one_row(model, tmp_path):
    from types import SimpleNamespace

    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.scale_seq.speculation.scheduling import price_draft
    from sglang.srt.server_args import ServerArgs
    from support.launching import parser

    kv_bytes = 2 * 2 * 128 * 4  # K and V, heads, head, float32
    expected = {"NGRAM": 0, "STANDALONE": 2 * kv_bytes, "EAGLE3": kv_bytes + 3 * 128 * 4}
    for algorithm, num_bytes in expected.items():
        flags = f"--model-path {model} --device cpu {drafts.prepare(algorithm, tmp_path)}"
        args = ServerArgs.from_cli_args(parser().parse_args(flags.split()))
        pricing = SimpleNamespace(_cell_size=0)
        price_draft(
            pricing, SimpleNamespace(server_args=args, model_config=ModelConfig(str(model)))
        )
        assert pricing._cell_size == num_bytes


def test_ngram_finds_what_a_plain_search_does():
    from sglang.srt.scale_seq.speculation.drafts.ngram import continuation

    rng = random.Random(0)
    rows = [rng.choices(range(rng.choice([1, 2, 3, 50])), k=60) for _ in range(300)]
    newest = [rng.randrange(1, 60) for _ in rows]
    found = continuation(torch.tensor(rows).int(), torch.tensor(newest), 5).tolist()
    texts = [row[: last + 1] for row, last in zip(rows, newest, strict=True)]
    assert found == [drafts.ngram_proposal(text, 5) for text in texts]

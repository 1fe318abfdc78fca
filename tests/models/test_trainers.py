"""TRL's trainers, and FSDP. What each saves is served, and verified."""

import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from scale_seq.serving.local import free_port
from support import rewards
from support.checkpoints import table_name
from support.commands import ROOT, environment, read_tensors, scale_seq, write_qwen3
from support.parity import assert_close
from support.server import Server

pytestmark = pytest.mark.slow

CODE = {"trust_remote_code": True, "dtype": torch.float32}
PROMPTS = [[{"role": "user", "content": f"{number} and one?"}] for number in range(4)]
GOOD, BAD = ([{"role": "assistant", "content": text}] for text in ("more", "I will not say"))
PAIRS = [{"prompt": prompt, "chosen": GOOD, "rejected": BAD} for prompt in PROMPTS]


@pytest.fixture(scope="module")
def expanded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("expanded")
    scale_seq("expand", write_qwen3(folder / "plain"), folder / "model", "--streams", 2)
    return folder / "model"


def train(method, model, rows, folder, settings=(), **arguments):
    import trl
    from datasets import Dataset

    settings = {
        **{"max_steps": 4, "per_device_train_batch_size": 4, "learning_rate": 1e-3},
        **{"use_cpu": True, "bf16": False, "logging_steps": 1, "save_strategy": "no"},
        **dict(settings),
    }
    config = getattr(trl, f"{method}Config")(str(folder), **settings)
    trainer = getattr(trl, f"{method}Trainer")(
        model=model, args=config, train_dataset=Dataset.from_list(rows), **arguments
    )
    trainer.train()
    trainer.save_model(str(folder))
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def assert_trained_and_served(expanded, folder, tmp_path):
    before, after = read_tensors(expanded), read_tensors(folder)
    assert not any(
        before[name].float().equal(after[name].float()) for name in map(table_name, (0, 1))
    )
    with Server(folder, tmp_path) as server:
        scale_seq("verify", folder, "--url", server.url, "--tokens", 48)


def letters(completions, **_):
    return [float(sum(map(str.isalpha, chat[0]["content"]))) for chat in completions]


@pytest.mark.parametrize(
    ("method", "rows", "settings", "arguments"),
    [
        ("SFT", [{"messages": prompt + GOOD} for prompt in PROMPTS], {}, {}),
        ("DPO", PAIRS, {}, {}),
        (
            "GRPO",
            [{"prompt": prompt} for prompt in PROMPTS],
            {"num_generations": 4, "max_completion_length": 8, "beta": 0.01},
            {"reward_funcs": letters},
        ),
    ],
    ids=["SFT", "DPO", "GRPO"],
)
def test_trl(expanded, tmp_path, method, rows, settings, arguments):
    settings = settings | {"trust_remote_code": True}
    losses = train(method, str(expanded), rows, tmp_path / "out", settings, **arguments)
    assert method == "GRPO" or losses[-1] < 0.9 * losses[0]
    assert_trained_and_served(expanded, tmp_path / "out", tmp_path)


def test_a_reward_model_from_trl(expanded, tmp_path):
    out, settings = tmp_path / "out", {"trust_remote_code": True}
    losses = train("Reward", str(expanded), PAIRS, out, settings)
    assert losses[-1] < 0.5 * losses[0]
    assert_trained_and_served(expanded, out, tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(out, trust_remote_code=True)
    texts = [tokenizer.apply_chat_template(PROMPTS[0] + end)["input_ids"] for end in (GOOD, BAD)]
    model = AutoModelForSequenceClassification.from_pretrained(out, **CODE)
    with Server(out, tmp_path) as server:
        scores = rewards.classified(server, texts)
    assert_close(scores, torch.cat([model(torch.tensor([ids])).logits for ids in texts]))
    assert scores[0] > scores[1]


def test_fsdp_on_two_ranks_trains_as_one_does(expanded, tmp_path):
    from support.fsdp import train as train_steps

    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    torchrun += ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    env = environment()
    env["PYTHONPATH"] += f":{ROOT / 'tests'}"
    subprocess.run(
        [*torchrun, "-m", "support.fsdp", expanded, tmp_path / "out"], env=env, check=True
    )
    alone = AutoModelForCausalLM.from_pretrained(expanded, **CODE)
    train_steps(alone, slice(None))
    torch.testing.assert_close(
        read_tensors(tmp_path / "out"), dict(alone.state_dict()), atol=1e-5, rtol=0
    )
    assert_trained_and_served(expanded, tmp_path / "out", tmp_path)

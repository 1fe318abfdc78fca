"""PEFT's recipes: each trains what it names, and what it saves gives the trained scores again."""

import ast
import re

import peft
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model

from support.checkpoints import VOCAB_SIZE, table_name, write_checkpoint
from support.commands import load, pad, prompts, read_tensors, scale_seq, write_qwen3
from support.parity import assert_close
from support.reference import Reference

STREAMS, NEW = 3, [VOCAB_SIZE, VOCAB_SIZE + 1]
TABLES = ["embed_tokens", "lm_head"]
SOFT = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 3}


@pytest.fixture(scope="module", params=["own head", "tied head"])
def folder(tmp_path_factory, request):
    tied = request.param == "tied head"
    return write_checkpoint(tmp_path_factory.mktemp("model"), STREAMS, tie_word_embeddings=tied)


def train(model, extra=()):
    ids = torch.tensor([[*extra, *ids, *extra] for ids in prompts(9, 9)])
    optimiser = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=3e-3)
    losses = []
    for _ in range(4):
        losses.append(model(input_ids=ids, labels=ids).loss)
        losses[-1].backward()
        optimiser.step()
        optimiser.zero_grad()
    assert losses[-1] < losses[0]
    return ids[0], scores(model.eval(), ids[0])


@torch.no_grad()
def scores(model, ids):
    return model(input_ids=ids[None]).logits[0, -len(ids) :].log_softmax(-1)


def merged_again(model, base, ids, trained, tmp_path):
    """Returns the tensors of the merged checkpoint."""
    model.save_pretrained(tmp_path / "adapter")
    again = PeftModel.from_pretrained(base, tmp_path / "adapter")
    assert_close(scores(again, ids), trained)
    again.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert_close(scores(load(tmp_path / "merged"), ids), trained)
    assert_close(Reference(tmp_path / "merged").distributions(ids.tolist()), trained)
    return read_tensors(tmp_path / "merged")


@pytest.mark.parametrize(
    ("options", "tables_change"),
    [({}, False), ({"target_modules": "all-linear"}, False), ({"modules_to_save": TABLES}, True)],
    ids=str,
)
def test_lora(folder, tmp_path, options, tables_change):
    model = get_peft_model(load(folder), LoraConfig(task_type="CAUSAL_LM", **options))
    ids, trained = train(model)
    after, before = merged_again(model, load(folder), ids, trained, tmp_path), read_tensors(folder)
    changed = [
        not before[name].float().equal(after[name]) for name in map(table_name, range(STREAMS))
    ]
    assert changed == [tables_change] * STREAMS
    with model.disable_adapter():
        assert_close(scores(model, ids), Reference(folder).distributions(ids.tolist()))


@pytest.mark.parametrize("mean_resizing", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"modules_to_save": TABLES},
        {"target_modules": [*TABLES, "v_proj"]},
        {"trainable_token_indices": NEW},
    ],
    ids=str,
)
def test_added_tokens(folder, tmp_path, options, mean_resizing):
    def resized():
        model = load(folder)
        model.resize_token_embeddings(VOCAB_SIZE + len(NEW), mean_resizing=mean_resizing)
        return model

    base = resized()
    if base.config.tie_word_embeddings and "target_modules" in options:
        pytest.skip("PEFT cannot merge two adapters into one tied weight, for any model")
    start = base.state_dict()[table_name(STREAMS - 1)][NEW]
    model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", **options))
    ids, trained = train(model, NEW)
    last = merged_again(model, resized(), ids, trained, tmp_path)[table_name(STREAMS - 1)][NEW]
    are_trained = bool({"modules_to_save", "trainable_token_indices"} & options.keys())
    assert ((last - start).abs().max() > 1e-3) == are_trained


def test_a_second_adapter_is_told_what_to_write(folder):
    model, ids = (
        get_peft_model(load(folder), LoraConfig(modules_to_save=TABLES)),
        torch.tensor([1, 2]),
    )
    model.add_adapter("second", LoraConfig(modules_to_save=TABLES))
    with pytest.raises(ValueError, match="Write modules_to_save=") as caught:
        scores(model, ids)
    names = ast.literal_eval(re.search(r"\[.*\]", str(caught.value))[0])
    model.delete_adapter("second")
    model.add_adapter("second", LoraConfig(modules_to_save=names))
    model.set_adapter("second")
    train(model)
    trained = [name for name, p in model.named_parameters() if p.requires_grad and "embed" in name]
    assert len(trained) == STREAMS and all("second" in name for name in trained)


@pytest.mark.parametrize(
    "make",
    [
        lambda: peft.PromptTuningConfig(**SOFT),
        lambda: peft.PromptTuningConfig(**SOFT, prompt_tuning_init="SAMPLE_VOCAB"),
        lambda: peft.PromptEncoderConfig(**SOFT),
        lambda: peft.PrefixTuningConfig(**SOFT),
    ],
    ids=["prompt", "prompt from the vocabulary", "p-tuning", "prefix"],
)
def test_soft_prompts(folder, tmp_path, make):
    model = get_peft_model(load(folder), make())
    ids, trained = train(model)
    model.save_pretrained(tmp_path)
    again = PeftModel.from_pretrained(load(folder), tmp_path)
    assert_close(scores(again, ids), trained)
    short, long = prompts(4, 7)
    made = again.generate(**pad([short, long], "left"), max_new_tokens=4, eos_token_id=None)[1]
    assert made[7:].equal(scores(again, made)[6:-1].argmax(-1))


def test_a_soft_prompt_of_text_is_that_text(tmp_path):
    scale_seq("expand", write_qwen3(tmp_path / "plain"), folder := tmp_path / "n3", "--streams", 3)
    text = {"prompt_tuning_init_text": "abc", "tokenizer_name_or_path": str(folder)}
    config = peft.PromptTuningConfig(**SOFT, prompt_tuning_init="TEXT", **text)
    model, ids = get_peft_model(load(folder), config), torch.tensor(prompts(6)[0])
    assert_close(
        scores(model, ids), Reference(folder).distributions([64, 65, 66, *ids.tolist()])[3:]
    )
    ids, trained = train(model)
    model.save_pretrained(tmp_path)
    assert_close(scores(PeftModel.from_pretrained(load(folder), tmp_path), ids), trained)

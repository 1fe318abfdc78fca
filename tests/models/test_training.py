"""The loss, gradients, Trainer and PEFT, and what `save_pretrained` then writes."""

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import Trainer, TrainingArguments

from scale_seq.models.source import open_source
from support.checkpoints import VOCAB_SIZE, table_name, write_checkpoint
from support.commands import load, pad, prompts, read_config, read_tensors
from support.parity import assert_close
from support.reference import Reference

STREAMS = 3


@pytest.fixture(scope="module", params=["own head", "tied head"])
def folder(tmp_path_factory, request):
    tied = request.param == "tied head"
    return write_checkpoint(tmp_path_factory.mktemp("model"), STREAMS, tie_word_embeddings=tied)


def labelled(batch):
    inputs = pad(batch, "right")
    return inputs | {"labels": inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)}


def train(model, output, resume=None, **options):
    settings = {"max_steps": 4, "per_device_train_batch_size": 4, "save_strategy": "no"} | options
    arguments = TrainingArguments(
        str(output),
        learning_rate=2e-3,
        logging_steps=1,
        use_cpu=True,
        disable_tqdm=True,
        **settings,
    )
    trainer = Trainer(
        model,
        arguments,
        train_dataset=[{"input_ids": ids} for ids in prompts(4, 13, 7, 10)],
        data_collator=lambda rows: labelled([row["input_ids"] for row in rows]),
    )
    trainer.train(resume_from_checkpoint=resume)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@torch.no_grad()
def assert_saves_what_it_computes(model, folder):
    model.save_pretrained(folder, max_shard_size="500KB")
    assert open_source(str(folder)).config.num_streams == STREAMS  # by the server's rules
    assert (folder / "modeling_qwen3_scale_seq.py").is_file()
    assert {"AutoConfig", "AutoModelForCausalLM"} <= read_config(folder)["auto_map"].keys()
    ids = [*prompts(15)[0], model.config.vocab_size - 1]
    ours = model.eval()(torch.tensor([ids])).logits[0].log_softmax(-1)
    assert_close(ours, Reference(folder).distributions(ids))


def test_the_loss_is_the_mean_over_labelled_tokens(folder):
    model, batch = load(folder), prompts(5, 12)
    total = -sum(Reference(folder).logprobs(ids).sum() for ids in batch)
    assert_close(model(**labelled(batch)).loss, total / 15)
    assert_close(model(**labelled(batch), num_items_in_batch=40).loss, total / 40)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_gives_every_table_the_same_gradient(folder, reentrant):
    plain, checkpointed = load(folder).train(), load(folder).train()
    checkpointed.gradient_checkpointing_enable({"use_reentrant": reentrant})
    passes = []
    checkpointed.model.layers[0].mlp.register_forward_pre_hook(lambda *_: passes.append(1))
    for model in (plain, checkpointed):
        model(**labelled(prompts(5, 12))).loss.backward()
    assert len(passes) == 2
    for name, weight in plain.named_parameters():
        assert weight.grad.any(), name
        torch.testing.assert_close(checkpointed.get_parameter(name).grad, weight.grad)


def test_trainer_lowers_the_loss_accumulates_and_resumes(folder, tmp_path):
    model = load(folder)
    losses = train(model, tmp_path, save_strategy="steps", save_steps=2)
    assert losses[-1] < 0.7 * losses[0]
    assert_saves_what_it_computes(model, tmp_path / "trained")

    in_parts = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4}
    assert train(load(folder), tmp_path, **in_parts) == pytest.approx(losses, abs=1e-3)

    resumed = load(folder)
    train(resumed, tmp_path, resume=str(tmp_path / "checkpoint-2"))
    torch.testing.assert_close(resumed.state_dict(), model.state_dict())


def test_lora_trains_with_checkpointing_and_merges(folder, tmp_path):
    lora = LoraConfig(
        task_type="CAUSAL_LM",
        target_modules="all-linear",
        modules_to_save=["scale_seq_embed_tokens_list.1"],
    )
    model, inputs = get_peft_model(load(folder), lora), pad(prompts(4, 9), "left")
    losses = train(model, tmp_path, gradient_checkpointing=True)
    assert losses[-1] < losses[0] - 0.3
    expected = model.eval()(**inputs).logits.detach()
    assert model.generate(**inputs, max_new_tokens=1)[:, -1].equal(expected[:, -1].argmax(-1))

    model.save_pretrained(tmp_path / "adapter")
    merged = PeftModel.from_pretrained(load(folder), tmp_path / "adapter").merge_and_unload()
    assert_close(merged(**inputs).logits, expected)
    assert_saves_what_it_computes(merged, tmp_path / "merged")
    before, after = read_tensors(folder), read_tensors(tmp_path / "merged")
    kept = [before[name].float().equal(after[name]) for name in map(table_name, range(STREAMS))]
    assert kept == [True, True, False]


def test_resizing_grows_every_table(folder, tmp_path):
    model = load(folder)
    assert model.resize_token_embeddings(VOCAB_SIZE + 1, 64) is model.get_input_embeddings()
    assert_saves_what_it_computes(model, tmp_path)
    before, after = read_tensors(folder), read_tensors(tmp_path)
    for name in map(table_name, range(STREAMS)):
        assert len(after[name]) == 320 and after[name][:VOCAB_SIZE].equal(before[name].float())

"""Fine-tune a Hidden Decoding checkpoint: its extra tables in full, and its body through LoRA."""

from pathlib import Path
from typing import Any

import click
import rows
import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainingArguments,
    set_seed,
)

# Not q_proj or k_proj: the demo model's are so small that one step would drown them.
LORA_MODULES = ["v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


@click.command()
@click.argument("source")
@click.argument("data")
@click.argument("dest", type=click.Path(path_type=Path))
@click.option("--steps", default=6, show_default=True, type=click.IntRange(1))
def main(source: str, data: str, dest: Path, steps: int) -> None:
    """Train SOURCE on DATA, a file, a folder or a Hub name in one of TRL's forms, and save DEST."""
    if dest.exists():
        raise click.UsageError(f"{dest} exists. Name a new folder.")
    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=True)
    examples = rows.read(data, tokenizer)

    base = AutoModelForCausalLM.from_pretrained(source, trust_remote_code=True, dtype=torch.float32)
    tables = [f"scale_seq_embed_tokens_list.{i}" for i in range(base.config.scale_seq_times)]
    lora = LoraConfig(task_type="CAUSAL_LM", target_modules=LORA_MODULES, modules_to_save=tables)
    model: Any = get_peft_model(base, lora)
    arguments = TrainingArguments(
        str(dest),
        max_steps=steps,
        per_device_train_batch_size=4,
        learning_rate=3e-3,
        lr_scheduler_type="constant",
        logging_steps=1,
        save_strategy="no",
        dataloader_pin_memory=False,
    )
    collator = DataCollatorForSeq2Seq(tokenizer)
    trainer = Trainer(model, arguments, train_dataset=examples, data_collator=collator)
    trainer.train()

    model.merge_and_unload().bfloat16().save_pretrained(dest)
    tokenizer.save_pretrained(dest)
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    click.echo(f"The loss went from {losses[0]:.2f} to {losses[-1]:.2f}. {dest} holds the model.")


if __name__ == "__main__":
    main()

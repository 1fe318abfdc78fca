"""Quantise a Hidden Decoding checkpoint with llm-compressor."""

from pathlib import Path
from typing import Any

import click
import rows
import torch
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

FP8_KV = {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True, "dynamic": False}


@click.command()
@click.argument("source")
@click.argument("data")
@click.argument("dest", type=click.Path(path_type=Path))
@click.option(
    "--scheme",
    default="W4A16",
    show_default=True,
    type=click.Choice(["W4A16", "W4A16_ASYM", "FP8_DYNAMIC", "FP8_BLOCK", "FP8"]),
)
@click.option("--kv-scales", is_flag=True, help="Also calibrate scales for FP8 KV.")
@click.option("--skip", multiple=True, help="A module to leave as it is: a name, or re:PATTERN.")
@click.option("--tokens", default=512, show_default=True, help="Of each text. Each is n rows.")
def main(
    source: str,
    data: str,
    dest: Path,
    scheme: str,
    kv_scales: bool,
    skip: tuple[str, ...],
    tokens: int,
) -> None:
    """Calibrate SOURCE on DATA, in one of TRL's forms or a text a line, and save DEST."""
    if dest.exists():
        raise click.UsageError(f"{dest} exists. Name a new folder.")
    tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=True)
    texts = [row["input_ids"][:tokens] for row in rows.read(data, tokenizer, "text")]
    samples = Dataset.from_list(
        [{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in texts]
    )
    model: Any = AutoModelForCausalLM.from_pretrained(
        source, trust_remote_code=True, dtype=torch.bfloat16
    )
    modifier = GPTQModifier if scheme.startswith("W4A16") else QuantizationModifier
    recipe = modifier(
        targets="Linear",
        scheme=scheme,
        ignore=["lm_head", *skip],
        kv_cache_scheme=FP8_KV if kv_scales else None,
    )
    oneshot(
        model=model,
        processor=tokenizer,
        recipe=recipe,
        trust_remote_code_model=True,
        dataset=samples,
        num_calibration_samples=len(samples),
        max_seq_length=tokens,
    )
    model.save_pretrained(dest, save_compressed=True)
    tokenizer.save_pretrained(dest)


if __name__ == "__main__":
    main()

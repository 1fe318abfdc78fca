"""`python -m benchmarks.training`: a training step, beside plain Qwen3's on as many rows."""

import gc
import statistics
import time
from typing import Any

import torch
import typer
from peft import LoraConfig, get_peft_model
from transformers import Qwen3Config, Qwen3ForCausalLM

from benchmarks import shapes
from scale_seq.models.modeling_qwen3_scale_seq import Qwen3ScaleSeqConfig, Qwen3ScaleSeqForCausalLM

_QWEN3_0_6B: dict[str, Any] = shapes.SHAPES["0.6b"].fields | {"use_cache": False}
_WARM_UP_STEPS, _TIMED_STEPS = 2, 5


def time_step(streams: int, tokens: int, with_lora: bool) -> tuple[float, float]:
    """Milliseconds, and the peak in GB. One stream is plain Qwen3."""
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    with torch.device("cuda"):
        config = Qwen3ScaleSeqConfig(scale_seq_times=streams - 1, **_QWEN3_0_6B)
        model: Any = (
            Qwen3ScaleSeqForCausalLM(config)
            if streams > 1
            else Qwen3ForCausalLM(Qwen3Config(**_QWEN3_0_6B))
        )
        model = model.bfloat16().train()
        if with_lora:
            model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear"))
        ids = torch.randint(shapes.VOCAB_SIZE, (1, tokens))
    optimiser = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], fused=True)
    seconds = []
    for _ in range(_WARM_UP_STEPS + _TIMED_STEPS):
        began = time.perf_counter()
        model(input_ids=ids, attention_mask=torch.ones_like(ids), labels=ids).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - began)
    return 1e3 * statistics.median(
        seconds[_WARM_UP_STEPS:]
    ), torch.cuda.max_memory_allocated() / 1e9


def main(rows: int = 8192) -> None:
    print("| Model | Tokens | LoRA | Full |\n| --- | --- | --- | --- |")
    for streams in (1, 2, 8):
        steps = (time_step(streams, rows // streams, with_lora) for with_lora in (True, False))
        cells = " | ".join(f"{ms:.0f} ms, {gb:.1f} GB" for ms, gb in steps)
        print(f"| {f'n={streams}' if streams > 1 else 'Qwen3'} | {rows // streams} | {cells} |")


if __name__ == "__main__":
    typer.run(main)

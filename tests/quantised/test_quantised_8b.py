"""The 8B shape at n=8, with 4-bit dummy weights and FP8 KV, within 24 GB."""

import json
import random

import pytest
import torch
from click.testing import CliRunner

from benchmarks.shapes import QWEN3_8B, VOCAB_SIZE, W4A16
from scale_seq.cli import main
from scale_seq.models.gpu import first_gpu
from support.commands import edit_config
from support.server import Server

pytestmark = pytest.mark.gpu_8b

BUDGET_BYTES = 24 * 10**9
WANTED_TOKENS = 20_000
# What a card of that size gets by default.
SMALL_CARD = "--chunked-prefill-size 256 --max-running-requests 256 --cuda-graph-max-bs-decode 64"


def test_24_gb_hold_20000_tokens_as_doctor_predicts(tmp_path):
    """This process takes the rest of the card."""
    model = QWEN3_8B.write(tmp_path / "model", 8)
    edit_config(model, quantization_config=W4A16)
    flags = "--kv-cache-dtype fp8_e4m3"
    sizing = f"--json --gpu-memory {BUDGET_BYTES / 2**30} {flags}"
    report = CliRunner().invoke(main, ["doctor", str(model), *sizing.split()])
    estimate = json.loads(report.stdout)["capacity"]
    flags += f" {SMALL_CARD} --mem-fraction-static {estimate['mem_fraction_static']}"
    flags += " --load-format dummy --skip-tokenizer-init"
    torch.cuda.empty_cache()
    free_bytes, usable_bytes = torch.cuda.mem_get_info()
    driver_bytes = int(first_gpu().memory_gib * 2**30) - usable_bytes  # part of any card's size
    num_bytes = max(0, free_bytes - (BUDGET_BYTES - driver_bytes))
    ballast = torch.empty(num_bytes, dtype=torch.uint8, device="cuda")
    try:
        with Server(model, tmp_path, flags, device="cuda") as server:
            print(f"doctor: {estimate['pool_tokens']} tokens, the server: {server.pool_tokens}")
            assert server.pool_tokens >= WANTED_TOKENS
            prompt = random.Random(0).choices(range(VOCAB_SIZE), k=WANTED_TOKENS)
            assert len(server.generate(prompt, 8, score_from=-1).output) == 8
            assert estimate["pool_tokens"] == pytest.approx(server.pool_tokens, rel=0.03)
    finally:
        del ballast
        torch.cuda.empty_cache()

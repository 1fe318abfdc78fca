"""With a window in 27 of its 36 layers, the 8B shape serves a prompt longer than its usual pool."""

import json
import random

import pytest
from click.testing import CliRunner

from benchmarks.shapes import QWEN3_8B, VOCAB_SIZE
from scale_seq.cli import main
from scale_seq.models import capacity
from scale_seq.models.checks import read_config
from support import windows
from support.server import Server

pytestmark = pytest.mark.gpu_8b

RATIO = "--swa-full-tokens-ratio 0.1"
FLAGS = (
    "--load-format dummy --skip-tokenizer-init --decode-log-interval 1 "
    "--cuda-graph-bs-decode 1 --cuda-graph-bs-prefill 16"
)


def test_a_long_request_holds_less(tmp_path):
    model = QWEN3_8B.write(tmp_path / "model", 8)
    stored = json.loads((model / "config.json").read_text())
    fields = stored | windows.window(4096, max_window_layers=9)
    (model / "config.json").write_text(json.dumps(fields))
    report = CliRunner().invoke(main, ["doctor", str(model), "--json", *RATIO.split()])
    estimate = json.loads(report.stdout)["capacity"]
    one_pool = capacity.Estimate(
        read_config(model), capacity.Host(estimate["gpu_memory_gib"])
    ).pool_tokens

    with Server(model, tmp_path, f"{FLAGS} {RATIO}", device="cuda") as server:
        assert estimate["pool_tokens"] == pytest.approx(server.pool_tokens, rel=0.03)
        prompt = random.Random(0).choices(range(VOCAB_SIZE), k=one_pool + 1000)
        assert len(server.generate(prompt, 200, score_from=-1).output) == 200
        full, windowed = map(max, zip(*windows.held_while_decoding(server.log), strict=True))
        print(
            f"{full} tokens in the full layers' pool of {server.pool_tokens}, and {windowed} in "
            f"the window pool of {windows.pool_tokens(server)}"
        )
        assert windowed <= 3 * 4096 // 8 + 128 + 4 * 16
        server.assert_idle()

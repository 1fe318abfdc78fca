"""`doctor` foresees the pool of a real server, from the 8B shape's config alone."""

import json

import pytest
from click.testing import CliRunner

from benchmarks.shapes import QWEN3_8B
from scale_seq.cli import main
from support.server import Server

pytestmark = pytest.mark.gpu_8b


@pytest.mark.parametrize(
    "flags", ["", "--quantization fp8 --kv-cache-dtype fp8_e4m3 --context-length 32768"]
)
def test_the_pool_is_within_3_percent(tmp_path, flags):
    model = QWEN3_8B.write(tmp_path / "model", 8)
    report = CliRunner().invoke(main, ["doctor", str(model), "--json", *flags.split()])
    estimate = json.loads(report.stdout)["capacity"]["pool_tokens"]
    flags += " --load-format dummy --skip-tokenizer-init"
    with Server(model, tmp_path, flags, device="cuda") as server:
        print(f"doctor: {estimate} tokens, the server: {server.pool_tokens}")
        assert estimate == pytest.approx(server.pool_tokens, rel=0.03)

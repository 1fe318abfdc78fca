"""The modes of `python -m benchmarks run` that need a real server, on tiny models."""

import re
import shlex
import subprocess
import sys

import pytest
import torch

from benchmarks import kv_quality
from scale_seq.serving.local import CPU_ENGINE
from support.checkpoints import write_checkpoint
from support.commands import ROOT, environment
from support.server import unused_models


def bench(folder, *options, code=0):
    variables = CPU_ENGINE | {"SGLANG_DISABLED_MODEL_ARCHS": unused_models()}
    how = shlex.join(f"{name}={value}" for name, value in variables.items())
    how += " --device cpu --max-total-tokens 8192 --sleep-on-idle"
    command = [sys.executable, "-m", "benchmarks", "run", "--out", folder / "r.json", *options]
    command += ["--server", f"ours@2={how}", "--repeats", "1"]
    done = subprocess.run(command, env=environment(), cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout + done.stderr


def row(output, *names):
    (line,) = re.findall(rf"^\| {' . '.join(names)} \|(.*)\|$", output, re.MULTILINE)
    return [cell.strip() for cell in line.split("|")]


@pytest.mark.slow
def test_features_are_timed_through_their_interfaces(tmp_path):
    chosen = "plain/small/[cg]*,tool-call/small/*,adapters/small/engine"
    model = write_checkpoint(tmp_path / "model", 2)
    output = bench(tmp_path, "--interfaces", model, "--shape", "tiny", "--workloads", chosen)
    assert all("(1.00x, " in cell for cell in row(output, "plain", "small")[:6])
    calls = row(output, "tool-call", "small")
    assert [cell.count("x") for cell in calls] == [0, 0, 0, 0, 2, 2, 0]
    assert row(output, "adapters", "small")[-1].endswith("(none, none)")


@pytest.mark.slow
def test_commands_are_timed_at_both_sizes(tmp_path):
    output = bench(tmp_path, "--commands", "--model", write_checkpoint(tmp_path / "model", 2))
    for name in [
        "expand",
        "doctor",
        "verify",
        "revert",
        "apply",
        "status",
        "export",
        "checkout",
        "rebase",
    ]:
        assert all(float(cell) > 0 for cell in row(output, name))


@pytest.mark.slow
def test_a_kv_format_is_compared_with_the_unquantised_server(tmp_path):
    model = write_checkpoint(tmp_path / "model", 2, max_position_embeddings=8192)
    (text := tmp_path / "text").write_text("Too short.")
    options = ("--model", model, "--kv-quality", text)
    assert "give a text of 8192 or more" in bench(tmp_path, *options, code=2)
    text.write_bytes((ROOT / "LICENSE").read_bytes()[:8192])
    short_kl, short_same, long_kl, long_same = map(float, row(bench(tmp_path, *options), "int4"))
    assert 0 < short_kl < 0.05 and 0 < long_kl < 0.05
    assert 0.5 < short_same < 1 and 0.5 < long_same < 1


def test_the_divergence_is_from_the_exact_distribution():
    exact, rounded = torch.tensor([[[0.9, 0.1], [0.5, 0.5]], [[0.4, 0.6], [0.5, 0.5]]]).log()
    expected = 0.9 * torch.tensor(0.9 / 0.4).log() + 0.1 * torch.tensor(0.1 / 0.6).log()
    assert kv_quality.compare(exact, rounded, torch.eye(2)) == pytest.approx(
        (expected.item() / 2, 0.5)
    )

"""`scale-seq draft`, from the command to a server that uses its draft."""

import json
import re
import shlex
import shutil
import signal
import subprocess
import sys
from collections import namedtuple

import numpy as np
import psutil
import pytest
import torch

from scale_seq.serving.local import free_port
from support import drafting, drafts, speculation
from support.checkpoints import VOCAB_SIZE, write_checkpoint
from support.commands import (
    ROOT,
    contents,
    edit_config,
    environment,
    read_config,
    read_tensors,
    scale_seq,
    write_qwen3,
)
from support.parity import FLOAT32
from support.server import Server

BRIEFLY = ("--minutes", 0.9, "--device", "cpu")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return drafting.write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def trained(model, tmp_path_factory):
    out = tmp_path_factory.mktemp("trained") / "my draft"
    result = drafting.train(model, out, *BRIEFLY)
    # On a slow machine the server's start takes most of that run.
    while (done := drafting.record(out))["generated_tokens"] < 4000 or (
        done["trained_tokens"] < 40_000
    ):
        result = drafting.train(model, out, *with_time_to_generate(out))
    return out, *result


def with_time_to_generate(out):
    """A resumed run starts no server unless it has well over the time that the last start took."""
    return "--minutes", 0.5 + drafting.record(out)["start_seconds"] / 30, "--device", "cpu"


def served(model, draft, out, tmp_path):
    link = tmp_path / f"draft-{len(list(tmp_path.iterdir()))}"
    link.symlink_to(draft)
    with Server(
        model, tmp_path, drafting.flags(link) + " --max-running-requests 32", env=speculation.ALWAYS
    ) as server:
        return drafting.tokens_a_step(server, out, FLOAT32)


def write_untrained(model, folder):
    from scale_seq.drafts import start
    from scale_seq.drafts.target import Target
    from scale_seq.drafts.work import Work
    from scale_seq.models.source import open_source

    layout = start.new_layout(target := Target(open_source(str(model))))
    tensors = start.new_tensors(layout, target, np.zeros(VOCAB_SIZE, np.int64))
    Work(folder).publish(layout.fields, layout.to_stored(tensors))
    return folder


def test_a_trained_draft_beats_an_untrained_one(model, trained, tmp_path):
    out, printed, output = trained
    assert sorted(file.name for file in out.iterdir()) == ["config.json", "model.safetensors"]
    assert shlex.split(output.splitlines()[-1])[-3:] == [str(out), "--device", "cpu"]
    untrained = served(model, write_untrained(model, tmp_path / "untrained"), out, tmp_path)
    assert untrained < 1.05 and printed > 1.15
    assert served(model, out, out, tmp_path) == pytest.approx(printed, abs=0.03)


@pytest.mark.slow
def test_a_stopped_run_loses_nothing_and_writes_no_draft(model, tmp_path):
    out, work = tmp_path / "out", tmp_path / "out.work"

    def stop_while(phase, number, minutes):
        process = drafting.start(model, out, "--minutes", minutes, "--device", "cpu")
        assert any(phase in line for line in process.stdout)
        if phase == "Generating":
            while len(list((work / "states").iterdir())) < 60:
                assert process.poll() is None
            assert "Another run is using" in scale_seq("draft", model, out, code=2).output
        process.send_signal(number)
        assert "The same command goes on" in process.communicate()[0]
        assert process.returncode == 128 + number and not out.exists()
        return drafting.record(out)

    first = stop_while("Generating", signal.SIGINT, 30)
    files = contents(work / "states")
    assert first["generated_tokens"] > 1000
    second = stop_while("Training", signal.SIGTERM, 0.5)
    steps = torch.load(work / "checkpoint.pt")["steps"]
    assert steps > 0 and second["trained_tokens"] > 0
    drafting.train(model, out, "--minutes", 0.3, "--device", "cpu")
    assert torch.load(work / "checkpoint.pt")["steps"] > steps
    assert contents(work / "states").items() >= files.items()


@pytest.mark.slow
def test_a_model_without_a_chat_template_gets_a_draft_after_a_kill(tmp_path):
    model, out = drafting.write_model(tmp_path / "model"), tmp_path / "out"
    (model / "chat_template.jinja").unlink()
    process, states = drafting.start(model, out, "--device", "cpu"), tmp_path / "out.work/states"
    assert any("Generating" in line for line in process.stdout)
    while len(list(states.glob("*.safetensors"))) < 60:
        assert process.poll() is None
    started = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    process.communicate()
    assert started and not psutil.wait_procs(started, timeout=30)[1] and not out.exists()
    kept = {file: file.read_bytes() for file in states.glob("*.safetensors")}
    printed, _ = drafting.train(model, out, *BRIEFLY)
    assert drafting.record(out)["trained_tokens"] > 0
    assert contents(states).items() >= kept.items()
    assert served(model, out, out, tmp_path) == pytest.approx(printed, abs=0.03)


@pytest.mark.slow
def test_a_finished_run_trains_further_within_its_disk(model, trained, tmp_path):
    out = shutil.copytree(trained[0].parent, tmp_path / "copy") / trained[0].name
    states, before = out.with_name(f"{out.name}.work") / "states", read_tensors(out)
    old = set(states.iterdir())
    assert drafting.train(model, out, *with_time_to_generate(out), "--disk", 0.04)[0] > 1.15
    assert drafting.record(out)["trained_tokens"] > drafting.record(trained[0])["trained_tokens"]
    assert not read_tensors(out)["fc.weight"].equal(before["fc.weight"])
    assert set(states.iterdir()) - old and sum(f.stat().st_size for f in states.iterdir()) < 4.1e7


@pytest.mark.slow
def test_two_ranks_train_a_given_draft_on_a_users_prompts(tmp_path):
    model = drafts.write_target(
        tmp_path / "model", 2, num_hidden_layers=3, max_position_embeddings=96
    )
    given = drafts.write_eagle3(tmp_path / "given", **drafts.VARIANTS["speculators"])
    rows = (json.dumps({"prompt": f"Question {number}?"}) for number in range(200))
    (data := tmp_path / "data.jsonl").write_text("\n".join(rows))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    torchrun += ["--master-addr", "127.0.0.1", "--master-port", str(free_port()), "-m", "scale_seq"]
    out = tmp_path / "out"
    arguments = ("--minutes", 1.3, "--device", "cpu", "--data", data, "--init", given)
    _, output = drafting.train_on(20_000, model, out, *arguments, launcher=torchrun)
    assert output.count("tokens a step") == 1 and len(list(tmp_path.glob("out.work/*.log"))) == 2
    assert read_config(out) == read_config(given)
    assert read_tensors(out)["d2t"].equal(read_tensors(given)["d2t"])
    assert served(model, out, out, tmp_path) > served(model, given, out, tmp_path)


def test_what_cannot_work_is_refused_before_anything_is_written(model, tmp_path, monkeypatch):
    (bad := tmp_path / "bad.jsonl").write_text('{"prompt": "a"}\n{"question": "b"}\n')
    narrow = drafts.write_eagle3(tmp_path / "narrow", hidden_size=64)
    plain, out = write_qwen3(tmp_path / "plain"), tmp_path / "new" / "out"
    before = contents(tmp_path)

    def refusal(*arguments):
        output = scale_seq("draft", "--device", "cpu", *arguments, code=2).output
        assert contents(tmp_path) == before
        return output

    assert "bad.jsonl, line 2, has nothing under" in refusal(model, out, "--data", bad)
    assert "has hidden_size 64, and this model needs 128; give --init" in refusal(
        model, out, "--init", narrow
    )
    assert "this is a plain Qwen3" in refusal(plain, out)
    assert f"add --init {narrow}" in refusal(model, narrow)
    assert "--disk holds too few answers" in refusal(model, out, "--disk", 0.001)
    assert "Make room, lower --disk" in refusal(model, out, "--disk", 10**6)
    assert "one argument too many" in refusal(model, out, "30")
    monkeypatch.setattr("psutil.virtual_memory", lambda: namedtuple("Memory", "available")(10**6))
    assert "GB of memory on cpu" in refusal(model, out)


def test_a_run_goes_on_only_with_its_own_model(model, trained, tmp_path):
    other = write_checkpoint(tmp_path / "other", 2, seed=1)
    refusal = scale_seq("draft", other, trained[0], "--device", "cpu", code=2).output
    assert "holds the states of another model" in refusal
    untrained = write_untrained(model, tmp_path / "untrained")
    refusal = scale_seq("draft", model, trained[0], "--init", untrained, "--device", "cpu", code=2)
    assert "started from another draft" in refusal.output


@pytest.mark.slow
def test_the_servers_refusal_is_passed_on(model, tmp_path):
    process = drafting.start(model, tmp_path / "out", *BRIEFLY, "--", "--pp-size", 2)
    assert "is not supported with --pp-size" in process.communicate()[0]
    assert process.returncode == 2 and not (tmp_path / "out").exists()


@pytest.mark.slow
def test_the_benchmark_measures_a_draft(trained, tmp_path):
    from benchmarks.drafts import PROMPTS

    assert len(set(PROMPTS.read_text().splitlines())) == 80
    model = drafting.write_model(tmp_path / "model")
    edit_config(model, max_position_embeddings=2048, eos_token_id=list(range(0, VOCAB_SIZE, 12)))
    server = "cpu=--device cpu --max-total-tokens 8192"
    command = [sys.executable, "-m", "benchmarks", "run", "--model", model, "--draft", trained[0]]
    command += ["--server", server, "--out", tmp_path / "results.json"]
    done = subprocess.run(command, env=environment(), cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert float(re.search(r"\| EAGLE3-always \| ([\d.]+)", done.stdout)[1]) > 1

"""What `scale-seq expand` refuses, what it leaves when it is stopped, and its memory."""

import resource
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from support.checkpoints import make_config, make_tensors, write_checkpoint, write_files
from support.commands import COMMAND, contents, edit_config, environment, scale_seq, write_qwen3


@pytest.fixture
def source(tmp_path):
    return write_qwen3(tmp_path / "qwen3", shards=3)


def refusal(source, folder, streams=2):
    before = contents(folder.parent)
    message = scale_seq("expand", source, folder, "--streams", streams, code=2).stderr
    assert contents(folder.parent) == before
    return message


def run_after(setup, *arguments):
    """The command in a process of its own, after some Python."""
    program = f"{setup}\nfrom scale_seq.cli import main\nmain()"
    command = [sys.executable, "-c", program, *map(str, arguments)]
    return subprocess.run(command, env=environment(), capture_output=True, text=True)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"model_type": "llama", "architectures": ["LlamaForCausalLM"]}, "'llama'"),
        ({"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"]}, "'qwen3_moe'"),
        ({"architectures": ["Qwen3ForTokenClassification"]}, "Qwen3ForTokenClassification"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantised (awq)"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantised (fp8)"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
        ({"num_hidden_layers": 3}, "model.layers.2."),
    ],
)
def test_a_source_that_cannot_be_served_is_named(source, tmp_path, settings, words):
    edit_config(source, **settings)
    assert words in refusal(source, tmp_path / "new")


def test_other_wrong_sources_are_named(source, tmp_path):
    new = tmp_path / "new"
    assert "There is no folder" in refusal(tmp_path / "typo", new)
    assert "is a file" in refusal(source / "config.json", new)
    assert "has 4 streams" in refusal(write_checkpoint(tmp_path / "n4", 4), new)
    shard = source / "model-00002-of-00003.safetensors"
    shard.write_bytes(shard.read_bytes()[:-10])
    assert shard.name in refusal(source, new)
    (source / "config.json").rename(source / "adapter_config.json")
    assert "merge_and_unload" in refusal(source, new)


def test_only_an_empty_folder_is_filled(source, tmp_path):
    (tmp_path / "file").write_text("mine")
    for taken in (source, tmp_path / "file"):
        assert "exists, and is left as it is" in refusal(source, taken)
    (tmp_path / "empty").mkdir()
    (tmp_path / "link").symlink_to("empty")
    scale_seq("expand", source, tmp_path / "link", "--streams", 2)
    assert (tmp_path / "empty/config.json").is_file()


def test_of_several_runs_at_once_one_makes_the_folder(source, tmp_path):
    command = [*COMMAND, "expand", source, tmp_path / "new", "--streams", "8"]
    runs = [subprocess.Popen(command, env=environment()) for _ in range(3)]
    assert sorted(run.wait() for run in runs) == [0, 2, 2]
    scale_seq("expand", tmp_path / "new", tmp_path / "whole", "--streams", 8)


def test_a_disk_that_is_too_small_is_refused(source, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    assert "Make room" in refusal(source, tmp_path / "new")


def test_a_write_that_fails_leaves_nothing(source, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        message = refusal(source, tmp_path / "new")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Could not write model-00001" in message


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_no_folder_and_the_next_run_works(source, tmp_path, number):
    after_one_shard = f"""
import signal
from scale_seq.models import shards
signal.signal(signal.SIGINT, signal.default_int_handler)
save = shards.save_file
shards.save_file = lambda *given: (save(*given), signal.raise_signal({number}))
"""
    arguments = ("expand", source, tmp_path / "new", "--streams", 2)
    assert run_after(after_one_shard, *arguments).returncode != 0
    left = {path.name for path in tmp_path.iterdir()} - {"qwen3"}
    assert left == ({".new.unfinished"} if number == signal.SIGKILL else set())
    scale_seq(*arguments)
    assert {path.name for path in tmp_path.iterdir()} == {"qwen3", "new"}


def test_memory_stays_near_one_shard_and_torch_is_not_needed(source, tmp_path):
    config = make_config(1, hidden_size=512, intermediate_size=2048, vocab_size=8192)
    config["num_hidden_layers"] = 16
    with torch.device("meta"):
        shapes = make_tensors(config)
    tensors = {name: torch.zeros_like(x, device="cpu") for name, x in shapes.items()}
    large = write_files(tmp_path / "large", config, tensors, shards=7)
    shard_bytes = max(file.stat().st_size for file in large.glob("*.safetensors"))
    # Not ru_maxrss, which starts from this process's.
    setup = """
import atexit, re, sys
sys.modules["torch"] = sys.modules["transformers"] = None
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]))
"""

    def peak_bytes(model):
        done = run_after(setup, "expand", model, f"{model}-n8", "--streams", 8)
        assert done.returncode == 0, done.stderr
        return 1024 * int(done.stdout.split()[-1])

    used_bytes = peak_bytes(large) - peak_bytes(source)
    print(f"{used_bytes=} {shard_bytes=}")
    assert shard_bytes / 2 < used_bytes < 1.5 * shard_bytes
    assert len(list((tmp_path / "large-n8").glob("*.safetensors"))) > 7


@pytest.mark.parametrize(
    ("missing", "arguments"),
    [("safetensors", ["expand", "a", "b", "--streams", 2]), ("torch", ["verify", "a"])],
)
def test_a_missing_extra_is_named(missing, arguments):
    done = run_after(f"import sys; sys.modules[{missing!r}] = None", *arguments)
    assert done.returncode == 2 and f"needs {missing}" in done.stderr
    assert "`models` extra" in done.stderr


def test_the_other_commands_import_nothing_heavy():
    heavy = ["torch", "transformers", "numpy", "peft"]
    done = run_after(f"import sys; sys.modules.update(dict.fromkeys({heavy}))", "--help")
    assert done.returncode == 0 and "expand" in done.stdout


@pytest.mark.parametrize("spare_mb", [10, 40, 80, 120, 160])
def test_running_out_of_memory_is_one_line(tmp_path_factory, spare_mb):
    source = tmp_path_factory.getbasetemp() / "wide"
    if not source.exists():
        write_qwen3(source, vocab_size=2**17)
    capped = f"""
import resource, scale_seq.cli, scale_seq.models.expand
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + {spare_mb} * 2**20,) * 2)
"""
    new = tmp_path_factory.mktemp("capped") / "new"
    done = run_after(capped, "expand", source, new, "--streams", 2)
    assert "Traceback" not in done.stderr and "panic" not in done.stderr, done.stderr
    assert (done.returncode, list(new.parent.iterdir())) in [(0, [new]), (2, [])]
    assert done.returncode == 0 or "memory" in done.stderr.splitlines()[-1]
    assert done.returncode or spare_mb > 10

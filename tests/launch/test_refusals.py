"""Refusals that depend on the device, the environment or another flag.

tests/surface tries every flag that is refused outright.
"""

import json
import os
import subprocess
import sys

import pytest

from support.checkpoints import make_config, make_tensors, write_checkpoint, write_files
from support.commands import scale_seq
from support.launching import H100_MB, resolve

REFUSED_ON_CPU = [
    "--quantization fp8",
    "--kv-cache-dtype fp8_e4m3",
    "--enable-hierarchical-cache",
    "--dtype bfloat16",
]
REFUSED_ON_GPU = [
    "--dtype float32",
    "--page-size 0",
]
ALLOWED_ON_GPU = [
    "",
    "--tp-size 2",
    "--pp-size 2",
    "--dp-size 2",
    "--nnodes 2 --tp-size 2",
    "--quantization fp8",
    "--kv-cache-dtype fp8_e4m3",
    "--kv-cache-dtype fp8_e5m2",
    "--kv-cache-dtype int4",
    "--kv-cache-dtype int4 --attention-backend triton --enable-hierarchical-cache",
    "--enable-hierarchical-cache --hicache-size 1",
    "--enable-hierarchical-cache --hicache-ratio 3",
    "--enable-deterministic-inference",
    "--enable-deterministic-inference --attention-backend triton",
    "--attention-backend flashinfer",
    "--is-embedding",
    "--enable-return-hidden-states --enable-metrics --enable-mixed-chunk",
]
# A flag from each kind of refusal.
ONLY_FOR_OTHER_MODELS = (
    "--enable-lora --enable-mfu-metrics --enable-tf32-matmul --load-format pt --page-size 3 "
    "--kv-cache-dtype fp8_e4m3 --dtype float16 --chunked-prefill-size -1 "
    "--max-lora-rank 8 --lora-target-modules all"
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), 4)


def refusal(model, flags="", **options):
    from sglang.srt.scale_seq.errors import Refused

    with pytest.raises(Refused) as caught:
        resolve(model, flags, **options)
    return str(caught.value)


@pytest.mark.parametrize("flags", REFUSED_ON_CPU)
def test_refused_on_the_cpu(model, flags):
    assert flags.split()[0] in refusal(model, flags)


@pytest.mark.parametrize("flags", REFUSED_ON_GPU)
def test_refused_on_the_gpu(model, flags):
    assert flags.split()[0] in refusal(model, flags, gpu_mb=H100_MB)


@pytest.mark.parametrize("flags", ALLOWED_ON_GPU)
def test_allowed_on_the_gpu(model, flags):
    assert resolve(model, flags, gpu_mb=H100_MB).page_size == 32


def test_the_host_cache_is_refused_for_very_wide_slots(tmp_path):
    wide = write_checkpoint(tmp_path, 17, num_attention_heads=8, num_key_value_heads=8)
    flag = "--enable-hierarchical-cache"
    assert "over 32 KiB" in refusal(wide, flag, gpu_mb=H100_MB)
    assert resolve(wide, f"{flag} --tp-size 2", gpu_mb=H100_MB).enable_hierarchical_cache


def test_refused_variables(model):
    from sglang.srt.scale_seq.launch import refusals

    assert "SGLANG_USE_HND_KVCACHE" in refusals._OFF_IN_ENVIRONMENT
    for name in refusals._OFF_IN_ENVIRONMENT.split():
        assert f"{name} is not supported; unset it" in refusal(model, env={name: "1"})
    assert resolve(model, env={"SGLANG_USE_HND_KVCACHE": "0"}).device == "cpu"
    assert "host, device" in refusal(model, env={"SGLANG_SCALE_SEQ_TABLES": "disk"})


def test_a_plain_qwen3_is_refused_nothing(tmp_path):
    config = make_config(1, architectures=["Qwen3ForCausalLM"], model_type="qwen3")
    del config["scale_seq_times"]
    plain = write_files(tmp_path, config, make_tensors(config))
    args = resolve(plain, ONLY_FOR_OTHER_MODELS, env={"SGLANG_USE_HND_KVCACHE": "1"})
    assert (args.enable_lora, args.page_size, args.chunked_prefill_size) == (True, 3, -1)


def test_the_command_prints_one_line_and_no_traceback(model):
    command = f"-m sglang.launch_server --device cpu --enable-mis --model-path {model}"
    done = subprocess.run(
        [sys.executable, *command.split()],
        env={**os.environ, "PYTHONWARNINGS": "ignore"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 1
    assert "Traceback" not in done.stdout + done.stderr
    last = done.stderr.splitlines()[-1]
    assert last == "Hidden Decoding: --enable-mis is not supported; launch without it."


SEVERAL = "--enable-mis --dtype float16 --speculative-algorithm EAGLE3 --pp-size 2 --enable-lora"


def test_all_refusals_come_at_once(model):
    lines = refusal(model, SEVERAL, gpu_mb=H100_MB).splitlines()
    causes = ["--enable-mis", "LoRA", "--pp-size", "--dtype", "needs a draft", "how much room"]
    assert [cause in line for cause, line in zip(causes, lines, strict=True)] == [True] * 6
    assert all("; " in line for line in lines)


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", [SEVERAL, "--quantization awq --no-such-flag", "--kv-cache-dtype nvfp4"]
)
def test_doctor_gives_the_same_list(model, flags):
    found = doctor_on_an_h100(model, flags, code=1)
    with pytest.raises(ValueError) as caught:
        resolve(model, flags, gpu_mb=H100_MB)
    failed = [row["text"] for row in found["checks"] if row["level"] == "fail"]
    assert failed == [
        line.removeprefix("Hidden Decoding: ") for line in str(caught.value).split("\n")
    ]
    assert found["launch_command"] is None


def test_doctor_passes_on_what_the_server_takes(model):
    flags = "--speculative-algorithm NGRAM --speculative-ngram-max-bfs-breadth 4"
    found = doctor_on_an_h100(model, flags)
    assert found["launch_command"].endswith(flags)
    assert any("breadth 4 is not available here; using 1" in row["text"] for row in found["checks"])


def doctor_on_an_h100(model, flags, code=0):
    card = ("--gpu-memory", 80, "--compute-capability", 9, "--json")
    return json.loads(scale_seq("doctor", model, *card, *flags.split(), code=code).stdout)

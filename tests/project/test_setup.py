"""What the Makefile does before it starts anything."""

import os
import socket
import subprocess
import threading

import pytest

from devtools import project, steps
from devtools.launch.plan import plan_launch
from devtools.project import ROOT, SetupError
from scale_seq.stack.series import Stack


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    program = tmp_path / "nvidia-smi"
    program.write_text("#!/bin/sh\necho 'GPU 0: NVIDIA H100'\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def plan(flags="", model=""):
    return plan_launch(model, "0", flags.split())


def last_value(launch, flag):
    pairs = zip(launch.flags, launch.flags[1:], strict=False)
    return dict(pairs).get(flag)


def test_without_a_gpu_the_demo_is_served_on_loopback_in_float32(no_gpu):
    launch = plan()
    assert launch.is_demo and launch.device == "cpu"
    assert (last_value(launch, "--host"), last_value(launch, "--dtype")) == ("127.0.0.1", "float32")
    assert launch.variables["SGLANG_HOST_IP"] == launch.variables["HOST_IP"] == "127.0.0.1"
    store = "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"
    assert launch.variables[store] != plan().variables[store]
    assert store not in plan("--dp-size 2").variables


def test_a_gpu_is_used_unless_the_flags_ask_for_the_cpu(gpu):
    launch = plan()
    assert launch.device == "gpu" and "--dtype" not in launch.flags
    assert "SGLANG_USE_CPU_ENGINE" not in launch.variables
    assert plan("--device=cpu").device == "cpu"


def test_flags_win_over_defaults_and_bring_their_variables(no_gpu):
    launch = plan("--dtype bfloat16 --model-path org/name --tp 2")
    assert last_value(launch, "--dtype") == "bfloat16" and not launch.is_demo
    assert launch.variables["SGLANG_CPU_OMP_THREADS_BIND"] == "0|1"
    assert launch.variables["TRITON_INTERPRET"] == "1"
    assert "SGLANG_CPU_OMP_THREADS_BIND" not in plan().variables


def test_a_folder_without_a_model_and_a_busy_port_are_refused(no_gpu, tmp_path):
    with pytest.raises(SetupError, match="holds no config.json"):
        plan(model=str(tmp_path))
    with socket.create_server(("127.0.0.1", 0)) as busy, pytest.raises(SetupError, match="PORT"):
        plan(f"--port {busy.getsockname()[1]}")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("test-gpu", "needs an NVIDIA GPU"),
        ("test-gpu-8b", "needs an NVIDIA GPU"),
        ("bench", "needs an NVIDIA GPU"),
        ("serve PORT=0 ARGS=--device=cuda", "needs an NVIDIA GPU"),
        ("serve PORT=http", "invalid int value"),
        ("test SGLANG=0.1", "SGLANG=0.1 has no series. Choose from 0.5.17"),
    ],
)
def test_make_refuses_what_cannot_work(no_gpu, arguments, message):
    done = subprocess.run(["make", *arguments.split()], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode != 0
    assert message in done.stderr and "Traceback" not in done.stderr


def test_a_step_runs_again_only_after_a_change_or_an_interruption(tmp_path):
    calls = []

    def interrupt(_):
        raise KeyboardInterrupt

    for inputs in ("a", "a", "b"):
        steps.once(tmp_path / "stamp", inputs, "step", calls.append)
    assert calls == [False, False]
    with pytest.raises(KeyboardInterrupt):
        steps.once(tmp_path / "stamp", "c", "step", interrupt)
    steps.once(tmp_path / "stamp", "b", "step", calls.append)
    assert calls == [False, False, True]


def test_a_second_make_waits_for_the_first(tmp_path, monkeypatch):
    order, is_waiting = [], threading.Event()
    monkeypatch.setattr(steps, "say", lambda _: is_waiting.set())

    def second():
        with steps.exclusive(tmp_path / "venv"):
            order.append("second")

    thread = threading.Thread(target=second)
    with steps.exclusive(tmp_path / "venv"):
        thread.start()
        assert is_waiting.wait(30)
        order.append("first")
    thread.join()
    assert order == ["first", "second"]


def test_make_and_the_command_read_the_same_releases():
    stack = Stack(project.PATCHES)
    assert project.releases() == list(stack.releases)
    assert project.choose_release("") == stack.default_version


def test_a_logged_step_shows_its_output_only_if_it_fails(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(steps, "_log", None)
    steps.keep_output_in(tmp_path / "log")
    steps.run("sh", "-c", "echo installed; echo warned >&2")
    assert capfd.readouterr() == ("", "")
    with pytest.raises(SetupError, match="for the reason above"):
        steps.run("sh", "-c", "echo disk full >&2; exit 1")
    assert capfd.readouterr().err == "disk full\n"
    assert (tmp_path / "log").read_text() == "installed\nwarned\ndisk full\n"

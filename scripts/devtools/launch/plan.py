"""`make serve`: the launch command and the variables for this machine."""

from __future__ import annotations

import argparse
import socket
import tempfile
import uuid
from dataclasses import dataclass
from pathlib import Path

from devtools import project
from devtools.envs.venvs import Venv
from devtools.project import LOGS, MODELS, SetupError
from devtools.steps import run, say
from scale_seq.serving.local import CPU_ENGINE, HOST, LOOPBACK, meeting_in

DEMO_MODEL = MODELS / "demo"

_CPU_FLAGS = "--device cpu --attention-backend torch_native --dtype float32 --max-total-tokens 4096"
_DEMO_NOTICE = (
    "No MODEL was given, so this uses the demo: SmolLM2-135M-Instruct converted to Hidden "
    "Decoding. It shows the plumbing, not the method's gain in quality."
)


@dataclass(frozen=True)
class Launch:
    device: str
    flags: list[str]
    variables: dict[str, str]  # defaults, which the user's own environment overrides
    is_demo: bool
    log: Path


def plan_launch(model: str, port: str, user_flags: list[str]) -> Launch:
    """Our defaults, then the user's flags: sglang lets the last of a repeated flag win."""
    place = ["--model-path", model or str(DEMO_MODEL), "--host", HOST, "--port", port]
    chosen = read_flags([*place, *user_flags])
    is_demo = chosen.model_path == str(DEMO_MODEL)
    if not is_demo:
        _check_model(chosen.model_path)
    _check_port(chosen.host, chosen.port)

    log = LOGS / f"serve-{chosen.port}.log"
    variables = LOOPBACK if chosen.nnodes == 1 else {}
    on_cpu = chosen.device == "cpu" if chosen.device else not project.has_gpu()
    if not on_cpu:
        project.require_gpu()
        return Launch("gpu", [*place, *user_flags], variables, is_demo, log)
    flags = [*place, *_CPU_FLAGS.split(), *user_flags]
    return Launch("cpu", flags, {**variables, **_cpu_variables(chosen)}, is_demo, log)


def prepare_demo(venv: Venv) -> None:
    say(_DEMO_NOTICE)
    run(venv.bin / "scale-seq", "demo-model", DEMO_MODEL)


def read_flags(flags: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="make serve", usage=argparse.SUPPRESS, add_help=False, allow_abbrev=False
    )
    parser.add_argument("--model-path", "--model")
    parser.add_argument("--host")
    parser.add_argument("--port", type=int)
    parser.add_argument("--device")
    parser.add_argument("--nnodes", type=int, default=1)
    parser.add_argument("--api-key")
    parser.add_argument("--ssl-certfile")
    parser.add_argument("--tp-size", "--tp", "--tensor-parallel-size", type=int, default=1)
    parser.add_argument("--dp-size", "--dp", "--data-parallel-size", type=int, default=1)
    return parser.parse_known_args(flags)[0]


def _cpu_variables(chosen: argparse.Namespace) -> dict[str, str]:
    variables = {**CPU_ENGINE, "OMP_NUM_THREADS": "1"}
    if chosen.dp_size == 1:
        variables |= meeting_in(Path(tempfile.gettempdir(), f"scale-seq-{uuid.uuid4().hex}"))
    if chosen.tp_size > 1:
        variables["SGLANG_NCCL_SO_PATH"] = "/nonexistent"
        variables["SGLANG_CPU_OMP_THREADS_BIND"] = "|".join(map(str, range(chosen.tp_size)))
    return variables


def _check_model(model: str) -> None:
    folder = Path(model)
    is_local = model.startswith(("/", ".", "~")) or folder.exists()
    if is_local and not (folder / "config.json").is_file():
        raise SetupError(
            f"{model} holds no config.json. Give MODEL a checkpoint's folder or its name on "
            "Hugging Face, or leave it out for the demo."
        )


def _check_port(host: str, port: int) -> None:
    """Find out now what sglang would only say after loading the model."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except (OSError, OverflowError) as error:
        raise SetupError(
            f"Cannot listen on {host}:{port} ({error}). Choose another PORT."
        ) from None

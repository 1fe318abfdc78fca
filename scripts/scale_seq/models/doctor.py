"""Check everything that a launch depends on, without importing sglang or loading a model."""

from __future__ import annotations

import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.metadata import distributions
from pathlib import Path

from packaging.requirements import Requirement

from scale_seq.errors import ToolError, name_some
from scale_seq.install.status import State, read_status
from scale_seq.install.target import Target, find_target
from scale_seq.models import capacity
from scale_seq.models.gpu import Gpu, first_gpu
from scale_seq.models.model_config import ModelConfig, read_model_config
from scale_seq.models.tensors import check_tensors
from scale_seq.stack.series import Release, Stack

OK, WARN, FAIL = "ok", "warn", "FAIL"

_HOPPER = 9
_GPU_HEAD_SIZES = (64, 128)
_MIN_DRIVER = 580  # The first for CUDA 13, which the supported releases are built on.
_CPU_LAUNCH = (
    "SGLANG_USE_CPU_ENGINE=1 python -m sglang.launch_server --model-path {model} --device cpu "
    "--attention-backend torch_native --dtype float32 --max-total-tokens 4096"
)
_GPU_LAUNCH = "python -m sglang.launch_server --model-path {model}"


@dataclass
class Diagnosis:
    rows: list[tuple[str, str, str]] = field(default_factory=list)  # Level, topic, text.
    launch_command: str | None = None

    @property
    def failed(self) -> bool:
        return any(level == FAIL for level, _, _ in self.rows)

    def add(self, level: str, topic: str, text: str) -> None:
        self.rows.append((level, topic, text))

    @contextmanager
    def checking(self, topic: str) -> Iterator[None]:
        """Turn an error into a row, so that the other checks still run."""
        try:
            yield
        except ToolError as error:
            self.add(FAIL, topic, str(error))

    def __str__(self) -> str:
        lines = [f"{level:<5} {topic:<9} {text}" for level, topic, text in self.rows]
        if self.launch_command:
            lines += ["", "Launch with:", f"  {self.launch_command}"]
        return "\n".join(lines)


def diagnose(
    stack: Stack, model: str | None, target_path: Path | None = None, card_gib: float | None = None
) -> Diagnosis:
    """`card_gib` asks for the estimate on another card than this machine's."""
    diagnosis, gpu = Diagnosis(), None
    with diagnosis.checking("gpu"):
        gpu = first_gpu()
        _check_gpu(diagnosis, gpu)
    with diagnosis.checking("sglang"):
        target = find_target(target_path)
        if release := _check_stack(diagnosis, stack, target):
            _check_kernels(diagnosis, release, target, FAIL if gpu else WARN)
    if model is not None:
        with diagnosis.checking("model"):
            _check_model(diagnosis, model, card_gib or (gpu.memory_gib if gpu else None))
    return diagnosis


def _check_gpu(diagnosis: Diagnosis, gpu: Gpu | None) -> None:
    if gpu is None:
        diagnosis.add(WARN, "gpu", "none found; the server can run on the CPU, slowly")
        return
    diagnosis.add(OK, "gpu", f"{gpu.name}, {gpu.memory_gib:.1f} GiB, driver {gpu.driver}")
    if int(gpu.compute_capability) != _HOPPER:
        diagnosis.add(
            WARN,
            "gpu",
            f"compute capability {gpu.compute_capability} is not Hopper's, so the default "
            "attention backend is Triton, not FlashAttention 3",
        )
    if int(gpu.driver.partition(".")[0]) < _MIN_DRIVER:
        diagnosis.add(WARN, "gpu", f"sglang's CUDA 13 builds need driver {_MIN_DRIVER} or later")


def _check_stack(diagnosis: Diagnosis, stack: Stack, target: Target) -> Release | None:
    status = read_status(stack, target)
    diagnosis.add(OK, "sglang", f"{status.release or 'unknown'} in {status.target}")
    levels = {State.APPLIED: OK, State.NO_RECEIPT: OK, State.OUTDATED: WARN}
    diagnosis.add(levels.get(status.state, FAIL), "stack", status.stack_in_words)
    if status.edited:
        diagnosis.add(WARN, "stack", f"edited since it was applied: {name_some(status.edited)}")
    return stack.releases.get(status.release or "")


def _check_kernels(diagnosis: Diagnosis, release: Release, target: Target, severity: str) -> None:
    # An installed sglang has its dependencies beside it; a source tree uses this environment's.
    search_path = [str(target.package.parent), *([] if target.installed_version() else sys.path)]
    for pin in map(Requirement, release.kernels):
        found = next(iter(distributions(name=pin.name, path=search_path)), None)
        if found and pin.specifier.contains(found.version, prereleases=True):
            diagnosis.add(OK, "kernels", f"{pin.name} {found.version}")
            continue
        state = f"is {found.version}" if found else "is not installed"
        diagnosis.add(
            severity,
            "kernels",
            f"{pin.name} {state}. On a GPU, sglang {release.version} needs `pip install {pin}`.",
        )


def _check_model(diagnosis: Diagnosis, model: str, card_gib: float | None) -> None:
    folder = _model_folder(model)
    config = read_model_config(folder)
    num_tensors = check_tensors(folder, config)
    diagnosis.add(
        OK,
        "model",
        f"n={config.num_streams}, {num_tensors} tensors, a context of {config.max_tokens:,} tokens",
    )
    if card_gib is not None and config.head_dim not in _GPU_HEAD_SIZES:
        raise ToolError(
            f"head_dim is {config.head_dim}, and the GPU backends take "
            f"{' or '.join(map(str, _GPU_HEAD_SIZES))}. Serve this model with --device cpu."
        )
    if card_gib is None:
        diagnosis.add(WARN, "capacity", "no GPU to size for; name one with --gpu-memory GIB")
    elif not _check_capacity(diagnosis, config, card_gib):
        return
    launch = _GPU_LAUNCH if card_gib else _CPU_LAUNCH
    diagnosis.launch_command = launch.format(model=shlex.quote(model))


def _check_capacity(diagnosis: Diagnosis, config: ModelConfig, card_gib: float) -> bool:
    num_tokens = capacity.estimate_pool_tokens(config, card_gib)
    weights = f"{capacity.gpu_weight_bytes(config) / capacity.GIB:.1f} GiB of weights"
    if not num_tokens:
        diagnosis.add(
            FAIL,
            "capacity",
            f"{weights} leave no KV pool in {card_gib:.1f} GiB. Use a larger card.",
        )
        return False
    diagnosis.add(
        OK,
        "capacity",
        f"an estimated {num_tokens:,} tokens fit in {card_gib:.1f} GiB, at "
        f"{capacity.kv_bytes_per_token(config):,} KV bytes a token beside {weights}; the tables "
        f"take {capacity.host_table_bytes(config) / capacity.GIB:.1f} GiB of host memory",
    )
    if num_tokens < config.max_tokens:
        diagnosis.add(WARN, "capacity", "the pool, not the context, will limit a request's length")
    return True


def _model_folder(model: str) -> Path:
    """A folder, or the copy of a Hub model that is already in the Hugging Face cache."""
    if Path(model).is_dir():
        return Path(model)
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    home = Path(os.environ.get("HF_HOME") or user_cache / "huggingface")
    hub = Path(os.environ.get("HF_HUB_CACHE") or home / "hub")
    repository = hub / f"models--{model.replace('/', '--')}"
    if not (repository / "refs/main").is_file():
        raise ToolError(
            f"{model} is neither a folder nor a model in the Hugging Face cache. Name the "
            "checkpoint's folder, or fetch the model with `hf download` first."
        )
    return repository / "snapshots" / (repository / "refs/main").read_text().strip()

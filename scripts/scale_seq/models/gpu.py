"""Ask nvidia-smi about the card that sglang would use."""

from __future__ import annotations

import os
import shutil
import subprocess
from dataclasses import dataclass

from scale_seq.errors import ToolError

_TIMEOUT_SECONDS = 20


@dataclass(frozen=True)
class Gpu:
    name: str
    memory_gib: float
    compute_capability: float
    driver: str


def first_gpu() -> Gpu | None:
    """The first visible card, or None on a machine without one."""
    first_visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0].strip()
    if first_visible in ("", "-1") or not shutil.which("nvidia-smi"):
        return None
    answer = _ask(first_visible, "name,memory.total,compute_cap,driver_version")
    try:
        name, memory_mib, capability, driver = (part.strip() for part in answer.split(","))
        return Gpu(name, float(memory_mib) / 1024, float(capability), driver)
    except ValueError:
        answer = answer.partition("\n")[0]
        raise ToolError(
            f"nvidia-smi answered {answer!r}. Check the NVIDIA driver and CUDA_VISIBLE_DEVICES."
        ) from None


def free_bytes(card: str) -> int:
    """0 if nvidia-smi cannot tell."""
    answer = _ask(card, "memory.free") if shutil.which("nvidia-smi") else ""
    return int(answer) * 2**20 if answer.isdigit() else 0


def _ask(card: str, fields: str) -> str:
    try:
        done = subprocess.run(
            [
                "nvidia-smi",
                f"--id={card}",
                f"--query-gpu={fields}",
                "--format=csv,noheader,nounits",
            ],
            capture_output=True,
            text=True,
            timeout=_TIMEOUT_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise ToolError("nvidia-smi did not answer. Check the NVIDIA driver.") from None
    return (done.stdout or done.stderr).strip()

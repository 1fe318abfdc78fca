"""Ask nvidia-smi about the card that sglang would use."""

from __future__ import annotations

import os
import shutil
import subprocess
from dataclasses import dataclass

from scale_seq.errors import ToolError

_QUERY = (
    "--query-gpu=name,memory.total,compute_cap,driver_version",
    "--format=csv,noheader,nounits",
)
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
    program = shutil.which("nvidia-smi")
    if program is None or first_visible in ("", "-1"):
        return None
    try:
        done = subprocess.run(
            [program, f"--id={first_visible}", *_QUERY],
            capture_output=True,
            text=True,
            timeout=_TIMEOUT_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise ToolError("nvidia-smi did not answer. Check the NVIDIA driver.") from None
    try:
        name, memory_mib, capability, driver = (part.strip() for part in done.stdout.split(","))
        return Gpu(name, float(memory_mib) / 1024, float(capability), driver)
    except ValueError:
        answer = (done.stdout or done.stderr).strip().partition("\n")[0]
        raise ToolError(
            f"nvidia-smi answered {answer!r}. Check the NVIDIA driver and CUDA_VISIBLE_DEVICES."
        ) from None

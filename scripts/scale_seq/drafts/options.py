"""What the user has asked of a run."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Options:
    model: str
    out: Path
    deadline: float  # by `time.monotonic`
    device: str
    data: Path | None
    init: str | None
    disk_gb: float | None
    server_flags: tuple[str, ...]

"""What `doctor` has found, as text or as JSON."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from scale_seq.errors import ToolError

OK, WARN, FAIL = "ok", "warn", "FAIL"


@dataclass
class Diagnosis:
    rows: list[tuple[str, str, str]] = field(default_factory=list)  # Level, topic, text.
    launch_command: str | None = None
    model: dict[str, Any] | None = None
    capacity: dict[str, Any] | None = None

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

    def as_json(self) -> dict[str, Any]:
        return {
            "ok": not self.failed,
            "checks": [
                {"level": level.lower(), "topic": topic, "text": text}
                for level, topic, text in self.rows
            ],
            "model": self.model,
            "capacity": self.capacity,
            "launch_command": self.launch_command,
        }

    def __str__(self) -> str:
        lines = [f"{level:<5} {topic:<9} {text}" for level, topic, text in self.rows]
        if self.launch_command:
            lines += ["", "Launch with:", f"  {self.launch_command}"]
        return "\n".join(lines)

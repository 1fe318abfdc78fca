"""An adoption's report: the verdict, and then what this run did, on one page."""

from __future__ import annotations

import json
import textwrap
from dataclasses import asdict, dataclass, field
from enum import Enum

_LINES_PER_STEP = 9
_LINE_CHARS = 300


class Outcome(Enum):
    ADOPTED = "adopted"
    SUPPORTED = "supported"  # It was already.
    NEEDS_WORK = "needs-work"
    ERROR = "error"  # It could not run.


@dataclass(frozen=True)
class Step:
    title: str
    summary: str
    details: list[str] = field(default_factory=list)


@dataclass
class Page:
    release: str
    outcome: Outcome = Outcome.ERROR
    reason: str = ""
    steps: list[Step] = field(default_factory=list)
    full_report: str = ""  # The file that holds what does not fit.

    @property
    def verdict(self) -> str:
        if self.outcome is Outcome.ADOPTED:
            return f"Adopted sglang {self.release}."
        if self.outcome is Outcome.SUPPORTED:
            return f"sglang {self.release} is already supported. There is nothing to do."
        return f"Not adopted: sglang {self.release}. {self.reason}"

    def add(self, title: str, summary: str, details: list[str] | None = None) -> None:
        self.steps.append(Step(title, summary, details or []))

    def as_text(self, *, in_full: bool = False) -> str:
        lines = [self.verdict, *([""] if self.steps else [])]
        for step in self.steps:
            details = step.details if in_full else self._fitted(step.details)
            lines += [f"{step.title}: {step.summary}", *(f"  {line}" for line in details)]
        return "\n".join(lines)

    def as_markdown(self) -> str:
        """All but the heading is one indented block, in which upstream's words stay text."""
        verdict, _, steps = self.as_text().partition("\n\n")
        heading, _, reason = verdict.partition(". ")
        body = "\n\n".join(filter(None, (reason, steps)))
        indented = "".join(f"    {line}".rstrip() + "\n" for line in body.splitlines())
        return f"## {heading.removesuffix('.')}\n\n{indented}"

    def as_json(self) -> str:
        fields = {"release": self.release, "outcome": self.outcome.value, "verdict": self.verdict}
        return json.dumps(fields | {"steps": [asdict(step) for step in self.steps]}, indent=2)

    def _fitted(self, details: list[str]) -> list[str]:
        lines = [
            line if len(line) <= _LINE_CHARS and "\n" not in line else _shortened(line)
            for line in details
        ]
        if len(lines) <= _LINES_PER_STEP:
            return lines
        kept = lines[: _LINES_PER_STEP - 1]
        return [*kept, f"and {len(lines) - len(kept)} more, in {self.full_report}"]


def _shortened(line: str) -> str:
    return textwrap.shorten(line, _LINE_CHARS, placeholder=" ...")

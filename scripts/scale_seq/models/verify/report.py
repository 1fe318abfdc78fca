"""The outcome of a comparison, as text and as JSON."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Gap(NamedTuple):
    """Between two lists of log-probabilities. A value that is not a number makes it infinite."""

    mean: float
    worst: float

    def within(self, tolerance: Gap) -> bool:
        return self.mean <= tolerance.mean and self.worst <= tolerance.worst

    def as_json(self) -> dict[str, float | None]:
        return {f"{key}_gap": x if math.isfinite(x) else None for key, x in self._asdict().items()}


class Cost(NamedTuple):
    """What a server's quantisation does to the model, on the tokens that were compared."""

    kl_divergence: float
    same_top_token: float  # a share

    def __str__(self) -> str:
        return (
            f"On these random tokens, this precision costs a KL divergence of "
            f"{self.kl_divergence:.2g}, and keeps {self.same_top_token:.0%} of the top tokens."
        )


class Phase(NamedTuple):
    num_scores: int
    gap: Gap


@dataclass
class Report:
    model: str
    url: str
    num_streams: int
    precision: dict[str, str | None]
    difference: str | None = None  # one that is plain without any scores
    tolerance: Gap = Gap(0.0, 0.0)
    phases: dict[str, Phase] = field(default_factory=dict)
    num_reused_tokens: int = 0
    cost: Cost | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def matches(self) -> bool:
        return not self.difference and not self._failed_phases()

    def as_json(self) -> dict[str, Any]:
        return {
            "verdict": "match" if self.matches else "mismatch",
            "message": self._verdict(),
            "model": self.model,
            "url": self.url,
            "streams": self.num_streams,
            **self.precision,
            "worst_gap": self._largest().as_json()["worst_gap"] if self.phases else None,
            "tolerance": self.tolerance.as_json() if self.phases else None,
            "phases": {
                name.replace(" ", "_"): {"scores": phase.num_scores, **phase.gap.as_json()}
                for name, phase in self.phases.items()
            },
            "reused_tokens": self.num_reused_tokens,
            "cost": self.cost and self.cost._asdict(),
            "notes": self.notes,
        }

    def __str__(self) -> str:
        precision = ", ".join(f"{key} {value}" for key, value in self.precision.items() if value)
        lines = [f"{self.model} (n={self.num_streams}) against {self.url} ({precision})"]
        if self.phases:
            lines.append(f"  {'':14}{'scores':>8}{'mean gap':>12}{'worst gap':>12}")
            rows = [(name, str(count), gap) for name, (count, gap) in self.phases.items()]
            for name, count, gap in [*rows, ("tolerance", "", self.tolerance)]:
                lines.append(f"  {name:14}{count:>8}{gap.mean:12.2g}{gap.worst:12.2g}")
        lines += [str(self.cost)] if self.cost else []
        return "\n".join([*lines, *(f"Note: {note}" for note in self.notes), self._verdict()])

    def _largest(self) -> Gap:
        return Gap(*map(max, zip(*(phase.gap for phase in self.phases.values()), strict=True)))

    def _failed_phases(self) -> list[str]:
        return [name for name, (_, gap) in self.phases.items() if not gap.within(self.tolerance)]

    def _verdict(self) -> str:
        if self.difference:
            return f"MISMATCH: {self.difference}"
        worst = f"the worst gap is {self._largest().worst:.2g}"
        failed = self._failed_phases()
        if not failed:
            reuse = (
                f", with {self.num_reused_tokens} tokens reused" if self.num_reused_tokens else ""
            )
            return f"MATCH: {worst}{reuse}."
        if "prefill" in failed:
            cause = "The server has other weights, tables in another order or other RoPE settings."
        else:
            cause = "Prefill is right, so suspect the KV cache, such as one kept over an update."
        return f"MISMATCH in {', '.join(failed)}: {worst}. {cause}"

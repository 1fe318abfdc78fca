"""Each feature through each interface that users call, beside the plain request and stock Qwen3."""

from benchmarks.interfaces.cases import WORKLOADS
from benchmarks.interfaces.mode import measure, report

__all__ = ["WORKLOADS", "measure", "report"]

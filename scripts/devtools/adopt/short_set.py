"""Run the short real-server set, and read what pytest recorded."""

from __future__ import annotations

import subprocess
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from devtools.envs.venvs import Venv

# A server that cannot start fails every test, and each takes a start to say so.
_OPTIONS = ("-m", "short", "--maxfail", "2", "-q")


@dataclass(frozen=True)
class ShortSet:
    passed: bool
    summary: str
    problems: list[str]


def run_short_set(root: Path, venv: Venv, patches: Path, log: Path) -> ShortSet:
    """A test that was skipped has shown nothing, so it does not pass."""
    record = log.with_suffix(".xml")
    record.unlink(missing_ok=True)
    variables = venv.environment() | {"SCALE_SEQ_PATCHES": str(patches), "PYTEST_ADDOPTS": ""}
    with log.open("w") as output:
        code = subprocess.run(
            [str(venv.bin / "pytest"), *_OPTIONS, f"--junitxml={record}"],
            cwd=root,
            env=variables,
            stdout=output,
            stderr=subprocess.STDOUT,
            check=False,
        ).returncode
    counts: Counter[str] = Counter()
    problems = []
    for case in ElementTree.parse(record).iter("testcase") if record.exists() else ():
        fault = next((part for part in case if part.tag in ("failure", "error", "skipped")), None)
        result = "passed" if fault is None else "skipped" if fault.tag == "skipped" else "failed"
        counts[result] += 1
        if fault is not None:
            problems.append(f"{result} {case.get('name')}: {_cause(fault.get('message', ''))}")
    summary = ", ".join(f"{count} {result}" for result, count in sorted(counts.items()))
    passed = code == 0 and counts.keys() == {"passed"}
    if not passed and not problems:
        problems.append(f"pytest exited with {code}")
    return ShortSet(passed, summary or "no test ran", problems)


def _cause(message: str) -> str:
    """A server that did not start is reported with its log, whose last error is the cause."""
    first, *rest = message.strip().splitlines() or [""]
    errors = [line.strip() for line in rest if "Error: " in line]
    return " ... ".join([first, *errors[-1:]])

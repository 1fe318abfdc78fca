"""Find where upstream has moved the code that a patch changes."""

from __future__ import annotations

import re
from collections import Counter
from typing import NamedTuple

from scale_seq.git import Git
from scale_seq.stack.patch import PACKAGE_PREFIX

_MIN_DISTINCTIVE_LINE_CHARS = 25
_NEARBY_LINES = 30


class _Match(NamedTuple):
    path: str
    line: int
    text: str


def new_places(git: Git, commit: str, path: str) -> list[str]:
    """`FILE:LINE` in the work tree, for each hunk of `commit` whose old lines have left `path`."""
    diff = git.text("diff", "--unified=6", f"{commit}^", commit, "--", path)
    hunks = [_distinctive_lines(hunk) for hunk in re.split(r"(?m)^@@.*\n", diff)[1:]]
    patterns = [f"-e{line}" for line in sorted(set().union(*hunks))]
    if not patterns:
        return []
    search = ("grep", "-n", "--only-matching", "--fixed-strings", *patterns, "--", "*.py")
    found = (git.attempt(*search) or "").splitlines()
    matches = [_Match(p, int(n), text) for p, n, text in (row.split(":", 2) for row in found)]
    places = (_best_place([m for m in matches if m.text in hunk], path) for hunk in hunks)
    return [f"{p.path.removeprefix(PACKAGE_PREFIX)}:{p.line}" for p in places if p]


def _distinctive_lines(hunk: str) -> set[str]:
    old = (line[1:].strip() for line in hunk.splitlines() if line.startswith((" ", "-")))
    return {s for s in old if len(s) >= _MIN_DISTINCTIVE_LINE_CHARS and "import " not in s}


def _best_place(matches: list[_Match], old_path: str) -> _Match | None:
    """The match in another file that has the most evidence near it, and more than `old_path`."""
    occurrences = Counter(match.text for match in matches)

    def evidence(place: _Match) -> float:
        """A line that occurs once in the package counts 1, and a common one next to nothing."""
        nearby = {
            match.text
            for match in matches
            if match.path == place.path and abs(match.line - place.line) <= _NEARBY_LINES
        }
        return sum(1 / occurrences[text] for text in sorted(nearby))

    best = max(matches, key=lambda m: (evidence(m), m.path == old_path), default=None)
    return best if best and best.path != old_path and evidence(best) >= 1 else None

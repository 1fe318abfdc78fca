"""patches/series: the one order of the patches, each with its range of releases."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import Version

from scale_seq.errors import ToolError
from scale_seq.stack.patch import CORE, FIXES, HOOKS

PATCH_NAME = re.compile(rf"({CORE}|{HOOKS}|{FIXES})/[\w+-][\w.+-]*\.patch", re.ASCII)
_VARIANT = re.compile(r"-(\d+(?:\.\d+)+(?:rc\d+|\.post\d+)?)\.patch$")


@dataclass(frozen=True)
class Line:
    text: str  # As it stands in the file.
    name: str = ""  # Empty for a blank line or a comment.
    specifiers: str = ""  # Empty for every release.

    def covers(self, version: str) -> bool:
        return bool(self.name) and _covers(self.specifiers, version)

    def changed_to(self, name: str, specifiers: str) -> Line:
        if (name, specifiers) == (self.name, self.specifiers):
            return self
        comment = "".join(self.text.partition("#")[1:])
        return Line("  ".join(filter(None, (name, specifiers, comment))), name, specifiers)


def read_lines(
    content: bytes, file: Path, supported: Collection[str], generated: Collection[str]
) -> list[Line]:
    """`generated` are the names of the overlay's patches."""
    lines: list[Line] = []
    for number, text in enumerate(content.decode("utf-8-sig", errors="replace").splitlines(), 1):
        line = Line(text, *text.partition("#")[0].strip().split(maxsplit=1))
        if line.name and (way_out := _fault(line, supported, generated)):
            raise ToolError(f"Line {number} of {file} is `{text}`. {way_out}")
        if line.name and any(line.name == earlier.name for earlier in lines):
            raise ToolError(
                f"{file} lists {line.name} twice. Keep one line, with all its releases."
            )
        lines.append(line)
    return lines


def _fault(line: Line, supported: Collection[str], generated: Collection[str]) -> str | None:
    if not (PATCH_NAME.fullmatch(line.name) and is_range(line.specifiers)):
        return (
            f"Write a patch under {HOOKS}/ or {FIXES}/, then its releases if it is not for all: "
            f"`{HOOKS}/pool.patch  >=0.5.19`."
        )
    if line.name in generated:
        return "That patch is generated from the overlay, and needs no line. Remove this one."
    # A variant is named after its first release, and may wait for that one to be adopted.
    if not any(map(line.covers, [*supported, *_VARIANT.findall(line.name)])):
        return (
            f"Its range holds none of the supported releases ({', '.join(supported)}). Correct "
            "the range, or remove the line."
        )
    return None


def is_range(specifiers: str) -> bool:
    try:
        SpecifierSet(specifiers)
    except InvalidSpecifier:
        return False
    return True


@cache
def _covers(specifiers: str, version: str) -> bool:
    return bool(selected(specifiers, [version]))


def selected(specifiers: str, versions: Iterable[str]) -> set[str]:
    return set(SpecifierSet(specifiers).filter(versions, prereleases=True))


def range_of(chosen: Collection[str], supported: Iterable[str]) -> str:
    """Specifiers for just `chosen`, open at an end where they reach the oldest or the newest."""
    ordered = sorted(supported, key=Version)
    places = [ordered.index(version) for version in chosen]
    first, last = min(places), max(places)
    parts = [f">={ordered[first]}"] if first else []
    parts += [f"!={version}" for version in ordered[first:last] if version not in chosen]
    if last + 1 < len(ordered):
        bound = f"<{ordered[last + 1]}"  # This would also shut out that release's candidates.
        parts.append(bound if selected(bound, [ordered[last]]) else f"<={ordered[last]}")
    return ",".join(parts)

"""The whole stack in memory, to be changed and then written as files."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from packaging.version import Version

from scale_seq.errors import ToolError
from scale_seq.stack.listing import Line, range_of, selected
from scale_seq.stack.new_files import OVERLAY, core_patches, release_patch
from scale_seq.stack.patch import CORE, FIXES, HOOKS, Patch
from scale_seq.stack.series import RELEASES_FILE, SERIES_FILE, Release, Series, Stack


@dataclass(eq=False)
class Entry:
    """A line of patches/series with its patch. A comment has no name and no releases."""

    name: str
    content: bytes
    releases: set[str]
    line: Line = field(default_factory=lambda: Line(""))

    @property
    def patch(self) -> Patch:
        return Patch(self.name, self.content)


class Draft:
    """A patch and its variants, `name-<first release>.patch`, are one family."""

    def __init__(self, stack: Stack) -> None:
        self.stack = stack
        self.releases = dict(stack.releases)
        self.overlay = dict(stack.overlay)
        self.entries: list[Entry] = []
        for line in stack.lines:
            content = stack.read(line.name) if line.name else b""
            releases = {version for version in self.releases if line.covers(version)}
            self.entries.append(Entry(line.name, content, releases, line))
        self.stored_names = {line.name for line in stack.lines if line.name}
        self._releases_file = stack.read(RELEASES_FILE)

    def listed(self, version: str) -> list[Patch]:
        """A release's patches that are not generated."""
        return [entry.patch for entry in self.entries if version in entry.releases]

    def series(self, version: str) -> Series:
        core = self.stack.core if self.overlay == self.stack.overlay else core_patches(self.overlay)
        return Series(version, (release_patch(version), *core, *self.listed(version)))

    def family(self, name: str) -> str:
        stem, _, suffix = name.removesuffix(".patch").rpartition("-")
        is_variant = re.fullmatch(r"\d+(\.\w+)+", suffix) and not name.startswith(CORE)
        return f"{stem}.patch" if is_variant else name

    def variants(self, family: str) -> list[Entry]:
        return [entry for entry in self.entries if self.family(entry.name) == family]

    def held(self, family: str, version: str) -> Entry | None:
        """The variant that a release gets."""
        return next((e for e in self.variants(family) if version in e.releases), None)

    def filed_name(self, name: str) -> str:
        """Where a patch goes that names no folder."""
        if "/" in name:
            return name
        is_fix = name.startswith("cpu-") or self.variants(self.family(f"{FIXES}/{name}"))
        is_hook = self.variants(self.family(f"{HOOKS}/{name}"))
        return f"{FIXES if is_fix and not is_hook else HOOKS}/{name}"

    def name_as_variant(self, entry: Entry) -> None:
        """Name the entry after its first release. One that has outlived that name gives it up."""
        stem = self.family(entry.name).removesuffix(".patch")
        entry.name = f"{stem}-{min(entry.releases, key=Version)}.patch"
        for other in self.entries:
            if other is not entry and other.name == entry.name:
                if not other.releases:
                    raise ToolError(
                        f"{other.name} serves no supported release, and a new variant needs its "
                        f"name. Rename it, or take it out of patches/{SERIES_FILE}."
                    )
                self.name_as_variant(other)

    def assign(self, entry: Entry, versions: Iterable[str]) -> None:
        """Give these releases this variant, in place of the one that they have."""
        versions = set(versions)
        for other in self.variants(self.family(entry.name)):
            if other is not entry:
                self.withdraw(other, versions)
        entry.releases |= versions

    def withdraw(self, entry: Entry, versions: Iterable[str]) -> None:
        """Take a patch from these releases, and from the stack if they were its last."""
        left = entry.releases.difference(versions)
        if entry.releases and not left:
            self.entries.remove(entry)
        entry.releases = left

    def move(self, entries: list[Entry], before: Entry | None) -> None:
        """Put entries above `before`, its neighbouring variants and their comments; else last."""
        rest = [entry for entry in self.entries if entry not in entries]
        place = rest.index(before) if before else len(rest)
        while before and place:
            if self.family(rest[place - 1].name) not in ("", self.family(before.name)):
                break
            place -= 1
        self.entries = rest[:place] + entries + rest[place:]

    def add_release(self, release: Release, like: str | None) -> None:
        """Support one more release, which starts with the patches of the release `like`."""
        version = release.version
        like = like if like in self.releases else None
        for entry in self.entries:
            if entry.line.covers(version) if like is None else like in entry.releases:
                entry.releases.add(version)
        later = "|".join(re.escape(v) for v in self.releases if Version(v) > Version(version))
        text = self._releases_file.decode()
        found = re.search(rf'^(#.*\n)*\[releases\."({later})"\]', text, re.MULTILINE)
        start = found.start() if found else len(text)
        parts = (text[:start].rstrip() + "\n", release.as_toml(), text[start:])
        self._releases_file = "\n".join(filter(None, parts)).encode()
        self.releases[version] = release

    def source_files(self) -> dict[str, bytes | None]:
        """What each file that is not generated should hold; None for one to delete."""
        listing = "".join(f"{self.line_of(entry).text}\n" for entry in self.entries)
        return {
            **dict.fromkeys(sorted(self.stored_names)),
            **{f"{OVERLAY}/{p}": self.overlay.get(p) for p in self.stack.overlay | self.overlay},
            **{entry.name: entry.content for entry in self.entries if entry.name},
            SERIES_FILE: listing.encode(),
            RELEASES_FILE: self._releases_file,
        }

    def line_of(self, entry: Entry) -> Line:
        """A range stays as it was written for as long as it selects the right releases."""
        specifiers = entry.line.specifiers
        covered = selected(specifiers, self.releases)
        if entry.releases and covered != entry.releases:
            specifiers = range_of(entry.releases, self.releases)
        elif entry.name and not entry.releases:  # Written ahead, for releases still to come.
            specifiers = ",".join([specifiers, *(f"!={version}" for version in sorted(covered))])
        return entry.line.changed_to(entry.name, specifiers)

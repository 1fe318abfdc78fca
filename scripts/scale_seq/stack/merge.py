"""Bring into a draft what a checkout has changed since it last agreed with patches/."""

from __future__ import annotations

from dataclasses import dataclass, replace
from difflib import SequenceMatcher

from scale_seq.errors import ToolError, name_some
from scale_seq.stack.checkout import Checkout, Known, fingerprint
from scale_seq.stack.commits import Commit
from scale_seq.stack.draft import Draft, Entry
from scale_seq.stack.listing import PATCH_NAME, is_range, selected
from scale_seq.stack.new_files import release_patch
from scale_seq.stack.patch import Patch
from scale_seq.stack.variants import Revision

EVERY_RELEASE = "all"


class Conflict(ToolError):
    def __init__(self, names: list[str]) -> None:
        super().__init__(
            f"{name_some(names)} changed in patches/ since this checkout was made or last "
            "exported, and in the checkout too. Make a new checkout and redo your change there. "
            "--force undoes instead all that this checkout lacks."
        )


@dataclass
class _Change:
    """What is known of one family: the checkout's commit, and the release's stored variant."""

    family: str
    commit: Commit | None
    known: Known | None
    held: Entry | None

    @property
    def is_changed_elsewhere(self) -> bool:
        stored = fingerprint(self.held.content) if self.held else None
        return stored != (self.known.stored_sha256 if self.known else None)


class Merge:
    """A three-way merge, a patch at a time. With `force` the checkout wins wherever they differ."""

    def __init__(self, draft: Draft, checkout: Checkout, force: bool) -> None:
        self.draft = draft
        self.version = checkout.release.version
        self.force = force
        self.is_new_release = self.version not in draft.releases
        if self.is_new_release:
            draft.add_release(checkout.release, like=checkout.rebased_from)
        self.known = {draft.family(name): known for name, known in checkout.known.items()}
        self.agreed: dict[str, Known] = {}  # The checkout's next record.
        self.revisions: list[Revision] = []
        self.kept: list[str] = []  # Changed in patches/ and left alone here.
        self.ranged: set[str] = set()  # The families that a `Releases:` line spoke for.
        self.warnings: list[str] = []
        self._conflicts: list[str] = []
        self._unplaced: list[Entry] = []

    def run(self, commits: list[Commit]) -> None:
        draft, ours = self.draft, self._by_family(commits)
        stored = [draft.family(e.name) for e in draft.entries if self.version in e.releases]
        for family in dict.fromkeys([*ours, *stored]):
            held = draft.held(family, self.version)
            change = _Change(family, ours.get(family), self.known.get(family), held)
            if change.commit:
                self._take_commit(change, change.commit)
            elif held:
                self._take_absence(change, held)
        if self._conflicts:
            raise Conflict(self._conflicts)
        self._take_order(list(ours), stored if self.force else list(self.known))

    def _by_family(self, commits: list[Commit]) -> dict[str, Commit]:
        ours: dict[str, Commit] = {}
        for commit in commits:
            if commit.patch.is_generated:
                generated = release_patch(self.version)
                if {c.path for c in commit.patch.changes} != {c.path for c in generated.changes}:
                    raise ToolError(
                        f"{generated.name} is generated, so the other files in '{commit.subject}' "
                        "would be lost. Move them to another commit."
                    )
                if not commit.has_tree_of(generated):
                    self.warnings.append(f"{generated.name} is generated: its commit is not used.")
                continue
            name = self.draft.filed_name(commit.patch.name)
            if not PATCH_NAME.fullmatch(name):
                raise ToolError(
                    f"'{commit.subject}' would be written to {name}. End its message with a line "
                    "such as `Patch-File: hooks/my-change.patch`, under core/, hooks/ or fixes/."
                )
            family = self.draft.family(name)
            if family in ours:
                raise ToolError(
                    f"Several commits would be written to {family}. Squash them, or give each its "
                    "own `Patch-File:` line."
                )
            ours[family] = replace(commit, patch=Patch(name, commit.patch.content))
        return ours

    def _take_commit(self, change: _Change, commit: Commit) -> None:
        known, entry = change.known, change.held
        has_new_range = commit.specifiers not in (None, known and known.specifiers)
        if entry and commit.equals(entry.patch):
            known = Known.of(entry.content)
        elif (
            known
            and commit.equals(Patch(commit.patch.name, known.content))
            and not (self.force and change.is_changed_elsewhere)
        ):
            if entry is None:
                self.warnings.append(
                    f"Left out {change.family}: this checkout has not changed it, and the series "
                    f"of sglang {self.version} lacks it. --force puts it back."
                )
            elif change.is_changed_elsewhere:
                self.kept.append(entry.name)
        elif self._may_overwrite(change):
            entry = self._revise(change, commit, spreads=not has_new_range)
            known = Known(fingerprint(entry.content), commit.patch.content)
        else:
            return
        if entry and has_new_range:
            self._take_range(entry, commit, is_same_text=entry is change.held)
        self.agreed[change.family] = replace(known, specifiers=commit.specifiers)

    def _take_absence(self, change: _Change, held: Entry) -> None:
        if change.known is None and not self.force:
            self.kept.append(held.name)
        elif self._may_overwrite(change):
            self.draft.withdraw(held, {self.version})

    def _may_overwrite(self, change: _Change) -> bool:
        if self.force or not change.is_changed_elsewhere:
            return True
        name = change.held.name if change.held else change.family
        if self.is_new_release:  # The other releases keep theirs.
            self.warnings.append(
                f"{name} changed in patches/ since the rebase. sglang {self.version} gets the "
                "checkout's version, without that change."
            )
            return True
        self._conflicts.append(name)
        return False

    def _revise(self, change: _Change, commit: Commit, spreads: bool) -> Entry:
        """Give this release the commit's text, or a stored variant that does the same."""
        draft, held, patch = self.draft, change.held, commit.patch
        variants = draft.variants(change.family)
        edited = None if self.is_new_release else held
        fits = commit.equals if edited else commit.has_tree_of
        entry = next((e for e in filter(None, (held, *variants)) if fits(e.patch)), None)
        is_new_text = entry is None
        if entry is None:
            entry = Entry(patch.name, patch.content, set())
            if edited:
                entry.name, entry.line = edited.name, edited.line
            place = draft.entries.index(held) + (not edited) if held else len(draft.entries)
            draft.entries.insert(place, entry)
            if held is None:
                self._unplaced.append(entry)
        elif entry.patch.message != patch.message:
            self.warnings.append(f"{entry.name} does the same, and keeps its own message.")
        draft.assign(entry, {self.version})
        self.revisions.append(Revision(entry, edited, is_new_text, spreads))
        return entry

    def _take_range(self, entry: Entry, commit: Commit, is_same_text: bool) -> None:
        line = f"`Releases: {commit.specifiers}` in '{commit.subject}'"
        specifiers = "" if commit.specifiers == EVERY_RELEASE else commit.specifiers or ""
        if not is_range(specifiers) or not selected(specifiers, [self.version]):
            raise ToolError(
                f"{line} must be a range that holds this checkout's release, such as "
                f"`>={self.version}`, or `{EVERY_RELEASE}`."
            )
        versions = selected(specifiers, self.draft.releases)
        self.draft.assign(entry, versions)
        if is_same_text:
            entry.releases = versions
        entry.line = entry.line.changed_to(entry.name, specifiers)
        self.ranged.add(self.draft.family(entry.name))

    def _take_order(self, ours: list[str], before: list[str]) -> None:
        """Put each commit that is new or was moved just before the one that follows it."""
        draft = self.draft
        blocks = SequenceMatcher(None, before, ours, autojunk=False).get_matching_blocks()
        unmoved = {family for _, start, size in blocks for family in ours[start : start + size]}
        following = None
        for family in reversed(ours):
            entry = draft.held(family, self.version)
            if entry is None:
                continue
            if family in before and family not in unmoved:
                draft.move(draft.variants(family), before=following)
            elif entry in self._unplaced:
                draft.move([entry], before=following)
            following = entry

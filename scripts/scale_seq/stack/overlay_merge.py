"""Bring into the overlay what a checkout has changed in its files, a file at a time."""

from __future__ import annotations

from collections.abc import Iterable

from scale_seq.errors import ToolError
from scale_seq.stack.checkout import Checkout, Known
from scale_seq.stack.commits import Commit
from scale_seq.stack.draft import Draft
from scale_seq.stack.merge import EVERY_RELEASE, Conflict
from scale_seq.stack.new_files import OUR_PACKAGE, OVERLAY, Overlay, core_patches
from scale_seq.stack.patch import Patch
from scale_seq.stack.rehearsal import Files, rehearse
from scale_seq.stack.series import Series


class OverlayMerge:
    """A three-way merge. With `force` the checkout wins wherever they differ."""

    def __init__(self, draft: Draft, checkout: Checkout, force: bool) -> None:
        self.draft, self.version, self.force = draft, checkout.release.version, force
        known = (Patch(name, known.content) for name, known in checkout.known.items())
        self.base = self._files(filter(self._is_unlisted_core, known))
        self.agreed: dict[str, Known] = {}  # The overlay's part of the checkout's next record.
        self.kept: list[str] = []  # Changed in patches/ and left alone here.

    def take(self, commits: list[Commit]) -> list[Commit]:
        """Merge the overlay's commits into the draft, and return the others."""
        own = list(filter(self._belongs, commits))
        for commit in own:
            if commit.specifiers not in (None, EVERY_RELEASE):
                raise ToolError(
                    f"The overlay serves every release. Remove `Releases: {commit.specifiers}` "
                    f"from '{commit.subject}'."
                )
        ours, overlay = self._files(commit.patch for commit in own), self.draft.overlay
        conflicts: list[str] = []
        for path in sorted(ours | overlay):
            base, mine, theirs = (files.get(path) for files in (self.base, ours, overlay))
            if mine == theirs:
                continue
            if theirs != base and not self.force:
                (self.kept if mine == base else conflicts).append(f"{OVERLAY}/{path}")
            elif mine is None:
                del overlay[path]
            else:
                overlay[path] = mine
        if conflicts:
            raise Conflict(conflicts)
        if taken := self.draft.stored_names & {patch.name for patch in core_patches(overlay)}:
            raise ToolError(
                f"The overlay's patch would take the place of {min(taken)}, which patches/series "
                "lists. Rename that patch, or make your change in its commit."
            )
        self.agreed = {patch.name: Known.of(patch.content) for patch in core_patches(ours)}
        return [commit for commit in commits if commit not in own]

    def _belongs(self, commit: Commit) -> bool:
        """Without a `Patch-File:` line, a commit that keeps to our own files does."""
        patch = commit.patch
        if "/" in patch.name:
            return self._is_unlisted_core(patch)
        paths = {change.path for change in patch.changes}
        listed = Series(self.version, tuple(self.draft.listed(self.version))).added_paths
        is_ours = all(path.startswith(OUR_PACKAGE) or path in self.base for path in paths)
        return is_ours and paths.isdisjoint(listed)

    def _is_unlisted_core(self, patch: Patch) -> bool:
        return patch.is_core and patch.name not in self.draft.stored_names

    def _files(self, patches: Iterable[Patch]) -> Overlay:
        files: Files = {}
        for step in rehearse(Series(self.version, tuple(patches)), {}):
            files |= step
        return {path: content for path, content in files.items() if content is not None}

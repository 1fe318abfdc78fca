"""Settle which releases take a patch's new text, and what each variant is called."""

from __future__ import annotations

from dataclasses import dataclass, replace

from packaging.version import Version

from scale_seq.stack.draft import Draft, Entry
from scale_seq.stack.generated import Misfit, patched, read_stock
from scale_seq.stack.patch import Patch


@dataclass(frozen=True)
class Revision:
    """The checkout's release has moved to `entry`."""

    entry: Entry
    edited: Entry | None  # The variant that the release had, if it was already supported.
    is_new_text: bool  # Else `entry` was stored already.
    spreads: bool  # Whether the other releases of `edited` follow, where they can.


def spread(draft: Draft, revisions: list[Revision]) -> None:
    """Move each release to the new texts with which its whole series still applies."""
    for version, release in draft.releases.items():
        offers = {
            r.edited.name: r.entry
            for r in revisions
            if r.spreads and r.edited and version in r.edited.releases
        }
        if not offers:
            continue
        paths = {change.path for entry in offers.values() for change in entry.patch.changes}
        series = draft.series(version)
        stock = read_stock(release, paths.union(series.paths))
        while offers:
            patches = tuple(
                Patch(p.name, offers[p.name].content) if p.name in offers else p
                for p in series.patches
            )
            try:
                patched(replace(series, patches=patches), stock)
                break
            except Misfit as misfit:
                # The culprit is the last new text, up to the failure, in one of the same files.
                tried = patches[: patches.index(misfit.patch) + 1]
                suspects = [p for p in tried if p.name in offers]
                near = [p for p in suspects if _paths(p) & _paths(misfit.patch)]
                if not suspects:
                    raise
                del offers[(near or suspects)[-1].name]
        for entry in offers.values():
            draft.assign(entry, {version})


def name_variants(draft: Draft, revisions: list[Revision]) -> list[str]:
    """Give each new text its file's name, and say what became of the rest of its family."""
    notes = []
    for revision in revisions:
        entry, old = revision.entry, revision.edited
        others = [e for e in draft.variants(draft.family(entry.name)) if e is not entry]
        if revision.is_new_text and others:
            named_for = {v for v in draft.releases if entry.name.endswith(f"-{v}.patch")}
            if old is None or named_for - entry.releases:
                draft.name_as_variant(entry)
            elif old in others:
                draft.name_as_variant(old)
        notes.append(f"{entry.name} holds for sglang {_listed(entry)}.")
        if old and old in others:
            reason = ", where the new one does not apply" if revision.spreads else ""
            notes.append(f"{old.name} keeps the old text for sglang {_listed(old)}{reason}.")
        if old and (rest := [e.name for e in others if e is not old]):
            notes.append(f"Its other variants are unchanged: {', '.join(rest)}.")
    return notes


def _paths(patch: Patch) -> set[str]:
    return {change.path for change in patch.changes}


def _listed(entry: Entry) -> str:
    return ", ".join(sorted(entry.releases, key=Version))

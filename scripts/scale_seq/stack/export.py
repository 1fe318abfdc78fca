"""Write a checkout's commits back to patches/."""

from __future__ import annotations

from scale_seq import transaction
from scale_seq.errors import ToolError, name_some
from scale_seq.stack import wheels
from scale_seq.stack.checkout import Checkout
from scale_seq.stack.commits import read_base, read_commits
from scale_seq.stack.draft import Draft
from scale_seq.stack.generated import ExportResult, Misfit, changed_files, read_stock, stock_file
from scale_seq.stack.merge import Merge
from scale_seq.stack.overlay_merge import OverlayMerge
from scale_seq.stack.rehearsal import Files
from scale_seq.stack.series import SERIES_FILE, Series, Stack
from scale_seq.stack.variants import name_variants, spread


def export(
    stack: Stack, checkout: Checkout, *, check: bool = False, force: bool = False
) -> ExportResult:
    """Bring the checkout's changes into patches/, all or nothing. `check` only reports."""
    root = stack.editable().root
    commits = read_commits(checkout)
    with transaction.exclusive(root):
        if not check:
            transaction.recover(root)
        stack = Stack(root)
        _require_same_wheel(stack, checkout)
        draft = Draft(stack)
        merge = Merge(draft, checkout, force)
        overlay = OverlayMerge(draft, checkout, force)
        merge.run(overlay.take(commits))
        merge.kept += overlay.kept
        try:
            spread(draft, merge.revisions)
            notes = name_variants(draft, merge.revisions)
            stock_files = {v: _stock_file(draft, checkout, v) for v in draft.releases}
            changes = changed_files(draft, stock_files)
        except Misfit as misfit:
            raise ToolError(f"{misfit.cause} {_way_out(misfit, merge)}") from None
        if not force:
            _refuse_to_overwrite_unlisted(draft, changes)
        warnings = _warnings(merge)
        if not check:
            transaction.write_all(root, changes)
            checkout.known = overlay.agreed | merge.agreed
            checkout.save()
    return ExportResult.of(root, changes, warnings, notes)


def _require_same_wheel(stack: Stack, checkout: Checkout) -> None:
    ours = checkout.release
    pinned = stack.releases.get(ours.version, ours)
    if pinned.sha256 != ours.sha256:
        raise ToolError(
            f"{checkout.folder} was made from another wheel of sglang {ours.version} than the one "
            f"that {stack.root} pins. Make a new checkout and redo your change there."
        )


def _stock_file(draft: Draft, checkout: Checkout, version: str) -> bytes:
    """Try a release's series. A wheel is downloaded only if the outcome can have changed."""
    series, release = draft.series(version), draft.releases[version]
    if version == checkout.release.version:
        return stock_file(series, read_base(checkout, series.paths))
    if not (wheels.cache_folder() / release.wheel).exists():
        stored = draft.stack.series(version)
        if stored.stock_file and _edits(stored) == _edits(series):
            return stored.stock_file
    return stock_file(series, read_stock(release, series.paths))


def _edits(series: Series) -> list[bytes]:
    edited = series.edited_paths
    return [p.diff for p in series.patches if any(c.path in edited for c in p.changes)]


def _way_out(misfit: Misfit, merge: Merge) -> str:
    if merge.draft.family(misfit.patch.name) in merge.ranged:
        return (
            f"Leave {misfit.version} out of that commit's `Releases:` line, and add the patch in a "
            "checkout of that release too."
        )
    if merge.kept:
        return (
            f"This checkout lacks the newer {name_some(merge.kept)}. Make a new checkout and redo "
            "your change there."
        )
    return (
        f"Keep your change clear of that patch, adapt the patch in a checkout of {misfit.version} "
        f"first, or correct its range in patches/{SERIES_FILE}."
    )


def _refuse_to_overwrite_unlisted(draft: Draft, changes: Files) -> None:
    new_names = {entry.name for entry in draft.entries}.intersection(changes) - draft.stored_names
    if in_the_way := [name for name in new_names if (draft.stack.root / name).exists()]:
        raise ToolError(
            f"{name_some(in_the_way)} is in patches/ but in no series. Move it away, or overwrite "
            "it with --force."
        )


def _warnings(merge: Merge) -> list[str]:
    draft = merge.draft
    warnings = [
        f"{patch.name} lacks {' and '.join(missing)} in its header."
        for patch in draft.series(merge.version).patches
        if (missing := patch.missing_header_parts())
    ]
    if merge.kept:
        warnings.append(
            f"Kept the newer {name_some(merge.kept)}, which this checkout lacks. If patches/ was "
            "reset since your last export, --force writes the checkout's version again."
        )
    affected: dict[str, list[str]] = {}
    for stored in draft.stack.all_series():
        diffs = {patch.diff for patch in stored.patches}
        patches = draft.series(stored.version).patches
        new = [
            patch.name for patch in patches if patch.diff not in diffs and not patch.is_generated
        ]
        if new and stored.version != merge.version:
            affected.setdefault(name_some(new), []).append(stored.version)
    for names, versions in affected.items():
        verb, pronoun = ("uses", "that release") if len(versions) == 1 else ("use", "those")
        warnings.append(f"sglang {', '.join(versions)} also {verb} {names}: test {pronoun} too.")
    return warnings + merge.warnings

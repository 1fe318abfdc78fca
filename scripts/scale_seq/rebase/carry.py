"""Carry a series to another sglang release by three-way merge."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum
from pathlib import Path

from packaging.version import Version

from scale_seq.errors import ToolError
from scale_seq.git import Git, GitError
from scale_seq.rebase.drift import Finding, find_drift
from scale_seq.rebase.moves import new_places
from scale_seq.rebase.symbols import Revision
from scale_seq.stack import wheels
from scale_seq.stack.checkout import (
    BASE_REF,
    BRANCH,
    Checkout,
    commit_series,
    import_wheel,
    name_in_release,
    new_repository,
    unpack_built_files,
)
from scale_seq.stack.patch import PACKAGE_PREFIX, Patch
from scale_seq.stack.series import Stack

OLD_BASE_REF = "refs/tags/old-upstream"
OLD_SERIES_REF = "refs/tags/old-stack"


class Verdict(Enum):
    CLEAN = "clean"  # The patch applies as it is.
    MERGED = "merged"  # It needed a three-way merge, which succeeded.
    CONFLICT = "conflict"


@dataclass(frozen=True)
class PatchResult:
    name: str
    verdict: Verdict
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class RebaseReport:
    old_version: str
    new_version: str
    folder: Path
    patches: list[PatchResult]
    findings: list[Finding]
    requirements: list[str]  # How the wheel's own differ, in words.

    @property
    def has_conflicts(self) -> bool:
        return any(result.verdict is Verdict.CONFLICT for result in self.patches)

    @property
    def names_to_adapt(self) -> list[Finding]:
        return [finding for finding in self.findings if not finding.calls_still_fit]

    @property
    def needs_work(self) -> bool:
        return self.has_conflicts or bool(self.names_to_adapt)


def rebase(
    stack: Stack,
    onto: str,
    *,
    old_version: str | None = None,
    folder: Path | None = None,
    local_wheel: Path | None = None,
) -> RebaseReport:
    """Leave a checkout of `onto` with the series rebased, or stopped at its first conflict."""
    new_wheel = _new_wheel(stack, onto, local_wheel)
    new = wheels.release_of(new_wheel)
    old = stack.release(old_version or _nearest_supported(stack, new.version))
    series = stack.series(old.version)
    folder = folder or Path("build", f"rebase-{new.version}")
    old_wheel = wheels.pinned_wheel(old)
    with new_repository(folder) as git:
        import_wheel(git, old_wheel, old.version, OLD_BASE_REF)
        import_wheel(git, new_wheel, new.version, BASE_REF)
        commit_series(git, series, OLD_BASE_REF, new.version)
        git.run("update-ref", OLD_SERIES_REF, "HEAD")
        commits = git.lines("rev-list", "--reverse", f"{OLD_BASE_REF}..HEAD")

        # `git rebase` stops at the first conflict, so a trial run on no branch reports on them all.
        git.run("checkout", "--quiet", "--detach", BASE_REF)
        results = [
            _try_patch(git, patch, commit, new.version)
            for patch, commit in zip(series.patches, commits, strict=True)
        ]
        findings, needs = _drift(git, "HEAD"), wheels.requirement_changes(old_wheel, new_wheel)
        report = RebaseReport(old.version, new.version, folder, results, findings, needs)

        try:
            git.run("rebase", "--quiet", "--onto", BASE_REF, OLD_BASE_REF, BRANCH)
        except GitError:
            if not report.has_conflicts:
                raise
        unpack_built_files(new_wheel, git.folder)
        Checkout.of(git.folder, new, series, old.version).save()
    return report


def recheck(checkout: Checkout) -> list[Finding]:
    """Compare upstream's names again, against the files that a rebased checkout now holds."""
    if checkout.rebased_from is None:
        raise ToolError(f"{checkout.folder} was not made by `scale-seq rebase`. Name one that was.")
    checkout.require_settled()
    return _drift(checkout.git, None)


def _new_wheel(stack: Stack, onto: str, local_wheel: Path | None) -> Path:
    if onto in stack.releases:
        return wheels.pinned_wheel(stack.releases[onto], local_wheel)
    wheel = local_wheel or wheels.unpinned_wheel(onto)
    version = wheels.release_of(wheel).version
    if local_wheel and onto not in (wheels.LATEST, version):
        raise ToolError(f"{wheel} is sglang {version}, not {onto}. Use --onto {version}.")
    return _new_wheel(stack, version, local_wheel) if version in stack.releases else wheel


def _nearest_supported(stack: Stack, version: str) -> str:
    ordered = sorted(stack.releases, key=Version)
    return next((v for v in reversed(ordered) if Version(v) <= Version(version)), ordered[0])


def _drift(git: Git, commit: str | None) -> list[Finding]:
    added = ("diff", "--name-only", "--no-renames", "--diff-filter=A", BASE_REF)
    our_paths = git.lines(*added, *([commit] if commit else []))
    return find_drift(Revision(git, OLD_SERIES_REF), Revision(git, commit), our_paths)


def _try_patch(git: Git, patch: Patch, commit: str, version: str) -> PatchResult:
    """Commit the patch on HEAD, leaving out the files in which it conflicts."""
    name = name_in_release(patch.name, version)
    try:
        git.run("apply", "--index", "--whitespace=nowarn", stdin=patch.content)
        result = PatchResult(name, Verdict.CLEAN)
    except GitError:
        merged = _merge(git, patch, commit, name)
        # Upstream has changed this code, and so may have made the patch needless.
        result = replace(merged, notes=(*merged.notes, *patch.retirement()))
    git.run("commit", "--quiet", "--allow-empty", "--message", name)
    return result


def _merge(git: Git, patch: Patch, commit: str, name: str) -> PatchResult:
    try:
        git.run("cherry-pick", "--no-commit", commit)
    except GitError:
        conflicted = git.lines("diff", "--name-only", "--diff-filter=U")
        if not conflicted:
            raise
        notes = tuple(_set_aside(git, patch, commit, path) for path in conflicted)
        return PatchResult(name, Verdict.CONFLICT, notes)
    touched = [p.removeprefix(PACKAGE_PREFIX) for p in git.lines("diff", "--cached", "--name-only")]
    if not touched:
        return PatchResult(name, Verdict.MERGED, ("upstream has this change, so it is dropped",))
    renamed = sorted(set(touched) - {change.path for change in patch.changes})
    return PatchResult(name, Verdict.MERGED, tuple(f"followed a rename to {p}" for p in renamed))


def _set_aside(git: Git, patch: Patch, commit: str, path: str) -> str:
    """Take upstream's side of a conflicted file, and describe the conflict."""
    note = path.removeprefix(PACKAGE_PREFIX)
    if git.attempt("checkout", "HEAD", "--", path) is None:
        git.run("rm", "--quiet", "--force", "--", path)
        note += " was removed upstream"
    elif note not in {change.path for change in patch.changes}:
        note += ", as upstream has renamed it"
    if places := new_places(git, commit, path):
        note += f" (the lines around the change are now in {' and '.join(places)})"
    return note

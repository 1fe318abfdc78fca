"""Carry a series to another sglang release, or to a fork, by three-way merge."""

from __future__ import annotations

import shlex
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from packaging.version import Version

from scale_seq.errors import ToolError
from scale_seq.git import Git, GitError
from scale_seq.install.target import Target
from scale_seq.rebase import forks
from scale_seq.rebase.drift import find_drift
from scale_seq.rebase.hooks import check_hooks, idle_modules, read_rows
from scale_seq.rebase.results import Check, PatchResult, RebaseReport, Verdict
from scale_seq.rebase.symbols import OUR_FOLDER, Revision
from scale_seq.rebase.trial import applies, try_patch
from scale_seq.stack import wheels
from scale_seq.stack.checkout import (
    BASE_REF,
    BRANCH,
    Checkout,
    commit_series,
    import_wheel,
    new_repository,
    unpack_built_files,
)
from scale_seq.stack.draft import Draft
from scale_seq.stack.new_files import release_patch
from scale_seq.stack.patch import PACKAGE_PREFIX, Patch
from scale_seq.stack.series import Series, Stack

OLD_BASE_REF = "refs/tags/old-upstream"
OLD_SERIES_REF = "refs/tags/old-stack"


def default_folder(version: str) -> Path:
    return Path("build", f"rebase-{version}")


def find_wheel(stack: Stack, onto: str, local_wheel: Path | None = None) -> Path:
    if onto in stack.releases:
        return wheels.pinned_wheel(stack.releases[onto], local_wheel)
    wheel = local_wheel or wheels.unpinned_wheel(onto)
    version = wheels.release_of(wheel).version
    if local_wheel and onto not in (wheels.LATEST, version):
        raise ToolError(f"{wheel} is sglang {version}, not {onto}. Use --onto {version}.")
    return find_wheel(stack, version, local_wheel) if version in stack.releases else wheel


def rebase(
    stack: Stack,
    onto: str,
    *,
    old_version: str | None = None,
    folder: Path | None = None,
    local_wheel: Path | None = None,
) -> RebaseReport:
    """Leave a checkout of `onto` with the series rebased, or stopped at its first conflict."""
    new_wheel = find_wheel(stack, onto, local_wheel)
    new = wheels.release_of(new_wheel)
    old = stack.release(old_version or _nearest_supported(stack, new.version))
    folder = folder or default_folder(new.version)
    with new_repository(folder) as git:
        report = _carry(git, stack, old.version, new_wheel, new.version, to_fork=False)
        unpack_built_files(new_wheel, git.folder)
        Checkout.of(git.folder, new, stack.series(old.version), old.version).save()
    needs = wheels.requirement_changes(wheels.pinned_wheel(old), new_wheel)
    return replace(report, folder=folder, requirements=needs)


def rebase_onto_fork(
    stack: Stack, fork: Target, *, old_version: str | None = None, folder: Path | None = None
) -> RebaseReport:
    """Try the series on a copy of the fork, which is kept only if `folder` is given."""
    version = stack.release(old_version or forks.base_release(stack, fork)).version
    with tempfile.TemporaryDirectory(prefix="scale-seq-") as scratch:
        forks.pack(fork, archive := Path(scratch, "fork.zip"))
        # It gets no record, so that `export` cannot take a fork's patches for the release's.
        with new_repository(folder or Path(scratch, "checkout")) as git:
            report = _carry(git, stack, version, archive, version, to_fork=True)
    return replace(report, folder=folder, fork=fork.package)


def recheck(checkout: Checkout) -> Check:
    """Check the names and the hook table again, as a rebased checkout's files now have them."""
    if checkout.rebased_from is None:
        raise ToolError(f"{checkout.folder} was not made by `scale-seq rebase`. Name one that was.")
    checkout.require_settled()
    git = checkout.git
    ours = git.lines("diff", "--name-only", "--no-renames", "--diff-filter=A", BASE_REF)
    ours += git.lines("ls-files", "--others", "--exclude-standard")
    rows = read_rows(git.folder / OUR_FOLDER)
    return _check(git, checkout.rebased_from, checkout.release.version, ours, rows)


def _nearest_supported(stack: Stack, version: str) -> str:
    earlier = [v for v in stack.releases if Version(v) <= Version(version)]
    return max(earlier, key=Version) if earlier else min(stack.releases, key=Version)


def _carry(
    git: Git, stack: Stack, old_version: str, archive: Path, version: str, *, to_fork: bool
) -> RebaseReport:
    series = stack.series(old_version)
    import_wheel(git, wheels.pinned_wheel(stack.release(old_version)), old_version, OLD_BASE_REF)
    import_wheel(git, archive, version, BASE_REF)
    commits, rows = _commit_old_series(git, series, version)
    # A fork gets its release's own series from `apply`, and so no other release's variants.
    draft = None if to_fork else Draft(stack)

    # Below a supported release, a range that leaves this one out was written with it in mind.
    is_between = any(Version(each) > Version(version) for each in stack.releases) and not to_fork

    results, taken, picks = [], [], []
    for patch, commit in zip(series.patches, commits, strict=True):
        if patch.is_generated:
            patch = release_patch(version)
        variant = draft and _fitting_variant(git, draft, patch)
        if draft and not variant and is_between and _has_ended(draft, patch, version):
            results.append(PatchResult(patch.name, Verdict.CLEAN, ("left out, as its range says",)))
            continue
        if variant:
            commit_series(git, Series(version, (variant,)), "HEAD", version)
            results.append(PatchResult(variant.name, Verdict.CLEAN, (f"in place of {patch.name}",)))
            patch, commit = variant, git.text("rev-parse", "HEAD")
        else:
            results.append(try_patch(git, patch, commit))
        taken.append(patch)
        picks.append(f"pick {commit} {patch.name}\n")

    ours = [PACKAGE_PREFIX + path for path in Series(version, tuple(taken)).added_paths]
    check = _check(git, old_version, version, ours, rows)
    if is_between:
        check = replace(check, hooks=[each for each in check.hooks if each.stops_the_start])
    later = _later_patches(git, draft, taken, version) if draft else []
    report = RebaseReport(check, None, results, [], later)
    try:
        _replay(git, picks)
    except GitError:
        if not report.has_conflicts:
            raise
    return report


def _commit_old_series(git: Git, series: Series, version: str) -> tuple[list[str], list[Any]]:
    """Commit the series on its own release, and then check out the new one on no branch.

    Returns the commits, and the stack's own hook table: it is run, and a fork may hold another.
    """
    # Only the files that the series touches are written, and not the old release's thousands.
    sparse = git.folder / ".git/info/sparse-checkout"
    sparse.write_text("".join(f"/{PACKAGE_PREFIX}{path}\n" for path in series.paths))
    git.run("config", "core.sparseCheckout", "true")
    commit_series(git, series, OLD_BASE_REF, version)
    rows = read_rows(git.folder / OUR_FOLDER)
    git.run("update-ref", OLD_SERIES_REF, "HEAD")
    git.run("checkout", "--quiet", "--detach", BASE_REF)
    git.run("sparse-checkout", "disable")
    sparse.unlink()
    return git.lines("rev-list", "--reverse", f"{OLD_BASE_REF}..{OLD_SERIES_REF}"), rows


def _fitting_variant(git: Git, draft: Draft, patch: Patch) -> Patch | None:
    """Another release's form of a patch that does not apply, if that form does."""
    others = [e.patch for e in draft.variants(draft.family(patch.name)) if e.name != patch.name]
    if not others or applies(git, patch):
        return None
    return next((other for other in reversed(others) if applies(git, other)), None)


def _has_ended(draft: Draft, patch: Patch, version: str) -> bool:
    lines = [entry.line for entry in draft.variants(draft.family(patch.name))]
    return bool(lines) and not any(line.covers(version) for line in lines)


def _later_patches(git: Git, draft: Draft, taken: list[Patch], version: str) -> list[str]:
    later = [v for v in draft.releases if Version(v) > Version(version)]
    families = {draft.family(patch.name) for patch in taken}
    theirs = draft.listed(min(later, key=Version)) if later else []
    return [p.name for p in theirs if draft.family(p.name) not in families and applies(git, p)]


def _check(
    git: Git, old_version: str, version: str, our_paths: list[str], rows: list[Any]
) -> Check:
    old, new = Revision(git, OLD_SERIES_REF, old_version), Revision(git, None, version)
    findings = find_drift(old, new, our_paths, idle_modules(rows, version))
    return Check(old_version, version, findings, check_hooks(rows, new, old_version))


def _replay(git: Git, picks: list[str]) -> None:
    """A real `git rebase` of these commits, for the maintainer to continue if it stops."""
    todo = git.folder / ".git/scale-seq-todo"
    todo.write_text("".join(picks) or "noop\n")
    scripted = replace(git, variables={"GIT_SEQUENCE_EDITOR": f"mv {shlex.quote(str(todo))}"})
    options = ("--quiet", "--interactive", "--empty=drop", "--onto", BASE_REF)
    scripted.run("rebase", *options, OLD_BASE_REF, BRANCH)

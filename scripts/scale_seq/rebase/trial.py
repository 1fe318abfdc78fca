"""Try each patch on another tree. `git rebase` stops at the first conflict; this goes on."""

from __future__ import annotations

from dataclasses import replace

from scale_seq.git import Git, GitError
from scale_seq.rebase.moves import new_places
from scale_seq.rebase.results import PatchResult, Verdict
from scale_seq.stack.patch import PACKAGE_PREFIX, Patch


def applies(git: Git, patch: Patch) -> bool:
    try:
        git.run("apply", "--check", stdin=patch.content)
    except GitError:
        return False
    return True


def try_patch(git: Git, patch: Patch, commit: str) -> PatchResult:
    """Commit the patch on HEAD, leaving out the files in which it conflicts."""
    try:
        git.run("apply", "--index", "--whitespace=nowarn", stdin=patch.content)
        result = PatchResult(patch.name, Verdict.CLEAN)
    except GitError:
        merged = _merge(git, patch, commit)
        # Upstream has changed this code, and so may have made the patch needless.
        result = replace(merged, notes=(*merged.notes, *patch.retirement()))
    # Plumbing, since `git commit` would look at every file of the tree.
    made = git.text("commit-tree", git.text("write-tree"), "-p", "HEAD", "-m", patch.name)
    git.run("update-ref", "HEAD", made)
    return result


def _merge(git: Git, patch: Patch, commit: str) -> PatchResult:
    try:
        git.run("cherry-pick", "--no-commit", commit)
    except GitError:
        conflicted = git.lines("diff", "--name-only", "--diff-filter=U")
        if not conflicted:
            raise
        notes = tuple(_set_aside(git, patch, commit, path) for path in conflicted)
        return PatchResult(patch.name, Verdict.CONFLICT, notes)
    touched = [p.removeprefix(PACKAGE_PREFIX) for p in git.lines("diff", "--cached", "--name-only")]
    if not touched:
        notes = ("upstream has this change, so it is dropped",)
        return PatchResult(patch.name, Verdict.MERGED, notes)
    renamed = sorted(set(touched) - {change.path for change in patch.changes})
    notes = tuple(f"followed a rename to {path}" for path in renamed)
    return PatchResult(patch.name, Verdict.MERGED, notes)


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

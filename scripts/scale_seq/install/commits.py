"""Record a series as commits in the user's own repository, without touching its work tree."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import replace
from email.utils import parseaddr
from pathlib import Path

from scale_seq.errors import ToolError, name_some
from scale_seq.git import TOOL_COMMITTER, TOOL_EMAIL, TOOL_NAME, Git, GitError
from scale_seq.install.receipt import Commits
from scale_seq.install.target import Target
from scale_seq.stack.patch import Patch
from scale_seq.stack.rehearsal import Files
from scale_seq.stack.series import Series


class Repository:
    """The repository that tracks a target. Paths are relative to the package."""

    def __init__(self, target: Target) -> None:
        git = target.git()
        if git is None:
            raise ToolError(
                f"No git repository tracks {target.package}, so there is nothing to commit to. "
                "Leave out --commit, or name a git checkout of sglang."
            )
        self.git = git
        self.head = git.text("rev-parse", "HEAD")

    def differing(self, commit: str, blobs: Mapping[str, str | None]) -> list[str]:
        """The paths whose content in `commit` is not the given blob."""
        rows = (line.split(maxsplit=3) for line in self.git.lines("ls-tree", commit, "--", *blobs))
        held = {path: blob for _, _, blob, path in rows}
        return [path for path, blob in blobs.items() if held.get(path) != blob]

    def require_nothing_staged(self, paths: Iterable[str]) -> None:
        if staged := self.git.lines("diff-index", "--cached", "--name-only", "HEAD", "--", *paths):
            raise ToolError(f"Changes to {name_some(staged)} are staged. Commit or unstage them.")

    def plan(self, series: Series, steps: list[Files], earlier: Commits | None) -> Commits | None:
        """Write one commit a patch, on no branch yet. Ours at the tip of HEAD are replaced."""
        if not self.differing(self.head, series.patched_blobs):
            return earlier if earlier and earlier.tip == self.head else None
        base = earlier.base if earlier and earlier.tip == self.head else self.head
        if differing := self.differing(base, series.stock_blobs):
            raise ToolError(
                f"The branch has its own version of {name_some(differing)}. Drop the commits that "
                "made it (an older stack's, perhaps) with `git rebase -i`, or leave out --commit."
            )
        self.require_nothing_staged(series.stock_blobs)
        with tempfile.TemporaryDirectory(prefix="scale-seq-") as scratch:
            variables = {"GIT_INDEX_FILE": str(Path(scratch, "index"))}
            if self.git.attempt("var", "GIT_COMMITTER_IDENT") is None:
                variables |= TOOL_COMMITTER
            git = replace(self.git, variables=variables)
            git.run("read-tree", base)
            tip = base
            for patch, files in zip(series.patches, steps, strict=True):
                tip = _commit(git, tip, patch, files)
        return Commits(base, tip)

    def move_head(self, commit: str, paths: Iterable[str]) -> None:
        """Point the branch at `commit`, and bring the index in line for `paths` only."""
        self.git.run("update-ref", "-m", "scale-seq", "HEAD", commit, self.head)
        try:
            self.git.run("reset", "--quiet", "--", *paths)
        except GitError:
            self.git.run("update-ref", "HEAD", self.head, commit)
            raise


def _commit(git: Git, parent: str, patch: Patch, files: Files) -> str:
    prefix = git.text("rev-parse", "--show-prefix")
    modes = {row.split("\t")[1]: row[:6] for row in git.lines("ls-files", "--stage", "--", *files)}
    entries = []
    for path, content in files.items():
        mode = "0" if content is None else modes.get(path, "100644")
        blob = git.text("hash-object", "-w", "--stdin", stdin=content or b"")
        entries.append(f"{mode} {blob}\t{prefix}{path}\n")
    git.run("update-index", "--index-info", stdin="".join(entries).encode())
    name, address = parseaddr(patch.field("From"))
    author = {
        "GIT_AUTHOR_NAME": name or TOOL_NAME,
        "GIT_AUTHOR_EMAIL": address or TOOL_EMAIL,
        "GIT_AUTHOR_DATE": patch.field("Date"),
    }
    message = f"{patch.field('Subject')}\n\n{patch.body}\n".encode()
    as_author = replace(git, variables={**git.variables, **author})
    return as_author.text("commit-tree", git.text("write-tree"), "-p", parent, stdin=message)

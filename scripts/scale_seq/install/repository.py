"""Read and write commits in the user's own repository, without touching its work tree."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from scale_seq.errors import ToolError, name_some
from scale_seq.git import TOOL_COMMITTER, GitError, blob_id
from scale_seq.install.applied import Read
from scale_seq.install.merge import Conflict, merge, unix
from scale_seq.install.target import Target
from scale_seq.stack.rehearsal import Files

_DRAFT_REF = "refs/scale-seq/draft"
_INDEX = ""  # In git's `REVISION:PATH`.


@dataclass(frozen=True)
class Draft:
    """A commit to be made."""

    message: str
    files: Files
    author: str | None = None  # As `Name <address> seconds +zone`.


class Repository:
    """The repository that tracks a target. Paths are relative to the package."""

    def __init__(self, target: Target) -> None:
        git = target.git()
        if git is None:
            raise ToolError(
                f"No git repository tracks {target.package}, so there is nothing to commit to. "
                "Leave out --commit, or name a git checkout of sglang."
            )
        self.target, self.git = target, git
        self.head = git.text("rev-parse", "HEAD")
        self._prefix = git.text("rev-parse", "--show-prefix")

    def files(self, commit: str, paths: Iterable[str]) -> Files:
        files: Files = dict.fromkeys(paths)
        names = "".join(f"{commit}:{self._prefix}{path}\n" for path in files)
        stream = io.BytesIO(self.git.run("cat-file", "--batch", stdin=names.encode()))
        for path in files:
            size = stream.readline().split()[-1]
            if size.isdigit():
                files[path] = stream.read(int(size) + 1)[:-1]
        return files

    def reader(self, commit: str, likely_paths: Iterable[str]) -> Read:
        files = self.files(commit, likely_paths)
        present = self._modes(commit).keys()

        def read(path: str) -> bytes | None:
            if path in present and path not in files:
                files.update(self.files(commit, [path]))
            return files.get(path)

        return read

    def changed_paths(self, old: str, new: str) -> list[str]:
        """A path outside the package starts with `/`."""
        paths = self.git.lines("diff-tree", "-r", "--name-only", "--no-renames", old, new)
        return [p[len(self._prefix) :] if p.startswith(self._prefix) else f"/{p}" for p in paths]

    def write(self, parent: str, drafts: list[Draft]) -> str:
        """Make the commits, on no branch, and return the last."""
        committer = self.git.attempt("var", "GIT_COMMITTER_IDENT") or replace(
            self.git, variables=TOOL_COMMITTER
        ).text("var", "GIT_COMMITTER_IDENT")
        modes = self._modes(parent)
        stream = [f"reset {_DRAFT_REF}\nfrom {parent}\n".encode()]
        for draft in drafts:
            people = f"author {draft.author or committer}\ncommitter {committer}"
            stream += [f"commit {_DRAFT_REF}\nmark :1\n{people}\n".encode()]
            stream += [_data(draft.message.encode())]
            for path, content in draft.files.items():
                if content is None:
                    stream += [f"D {self._prefix}{path}\n".encode()]
                else:
                    mode = modes.get(path, "100644")
                    stream += [f"M {mode} inline {self._prefix}{path}\n".encode(), _data(content)]
        stream += [f"\nget-mark :1\nreset {_DRAFT_REF}\n".encode()]  # So the ref is never written.
        return self.git.text("fast-import", "--quiet", stdin=b"".join(stream))

    def plan_move(self, commit: str, *, force: bool = False) -> Callable[[], None]:
        """What points the branch at `commit`. Staged changes stay staged, on top of it."""
        files, conflicts = self._staged_on(self.head, commit)
        if force:  # The work tree's copy of such an edit is saved.
            staged = self.files(_INDEX, conflicts)
            conflicts = [p for p in conflicts if unix(staged[p]) != unix(self.target.read(p))]
        if conflicts:
            raise ToolError(
                f"Changes to the stack's lines in {name_some(conflicts)} are staged. No file was "
                "changed. Commit or unstage them."
            )

        def move() -> None:
            before = self.files(_INDEX, files)
            self._stage(files, commit)
            try:
                self.git.run("update-ref", "-m", "scale-seq", "HEAD", commit, self.head)
            except GitError:
                self._stage(before, self.head)
                raise

        return move

    def undo_move(self, old: str, new: str) -> None:
        """Undo as much as was done of a move, unless the branch has gone elsewhere since."""
        if self.head in (old, new):
            files, conflicts = self._staged_on(new, old)
            self._stage({p: content for p, content in files.items() if p not in conflicts}, old)
            self.git.run("update-ref", "-m", "scale-seq", "HEAD", old, self.head)

    def _staged_on(self, old: str, new: str) -> tuple[Files, list[str]]:
        """The entries of the index that change when it goes from one commit to the other."""
        paths = self.changed_paths(old, new)
        staged, before, after = (self.files(commit, paths) for commit in (_INDEX, old, new))
        files, conflicts = {}, []
        for path in paths:
            try:
                files[path] = merge(staged[path], before[path], after[path], undoing=True)
            except Conflict as conflict:
                files[path] = conflict.forced
                conflicts.append(path)
        return {p: content for p, content in files.items() if content != staged[p]}, conflicts

    def _stage(self, files: Files, commit: str) -> None:
        if not files:
            return
        modes, entries = self._modes(commit), []
        for path, content in files.items():
            mode = "0" if content is None else modes.get(path, "100644")
            entries.append(f"{mode} {blob_id(content or b'')}\t{self._prefix}{path}\n")
        blobs = (b"blob\n" + _data(content) for content in files.values() if content is not None)
        self.git.run("fast-import", "--quiet", stdin=b"".join(blobs))
        self.git.run("update-index", "--index-info", stdin="".join(entries).encode())
        self.git.attempt("update-index", "-q", "--refresh")

    def _modes(self, commit: str) -> dict[str, str]:
        return {row.partition("\t")[2]: row[:6] for row in self.git.lines("ls-tree", "-r", commit)}


def _data(content: bytes) -> bytes:
    return b"data %d\n%b\n" % (len(content), content)

"""Read a checkout's commits as patches."""

from __future__ import annotations

import re
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from scale_seq.errors import ToolError, name_some
from scale_seq.git import Git, GitError
from scale_seq.stack.checkout import BASE_REF, TRAILER, Checkout
from scale_seq.stack.patch import PACKAGE_PREFIX, Patch
from scale_seq.stack.rehearsal import Files
from scale_seq.stack.series import Series

_FORMAT_PATCH = (
    *("format-patch", "-1", "--stdout"),
    # Nothing that depends on the commit's id, its place in the series or git's version.
    *("--zero-commit", "--no-signature", "--no-stat", "--keep-subject"),
    # Every file gets an `index` line of its own, which says whether it is added or deleted.
    *("--full-index", "--no-renames"),
    # The defaults, in case the checkout's own settings differ.
    *("--unified=3", "--diff-algorithm=myers", "--src-prefix=a/", "--dst-prefix=b/"),
)
_RELEASES_TRAILER = re.compile(r"^Releases:[ \t]*(.*?)[ \t]*$", re.MULTILINE)
_CONFLICT_MARKER = re.compile(rb"^\+(<{7}|>{7}) ", re.MULTILINE)
_ENDS_A_MAIL_BODY = re.compile(r"^(---(\s|$)|diff -|Index: )", re.MULTILINE)


@dataclass(frozen=True)
class Commit:
    git: Git
    id: str
    patch: Patch  # Named by the `Patch-File:` line, or else after the subject's topic.
    specifiers: str | None  # Those of its `Releases:` line.

    @property
    def subject(self) -> str:
        return self.patch.field("Subject")

    def has_tree_of(self, stored: Patch) -> bool:
        """Whether that patch applies in this commit's place, and leaves the same files."""
        if stored.diff == self.patch.diff:
            return True
        with tempfile.TemporaryDirectory(prefix="scale-seq-") as scratch:
            git = replace(self.git, variables={"GIT_INDEX_FILE": str(Path(scratch, "index"))})
            git.run("read-tree", f"{self.id}^")
            try:
                git.run("apply", "--cached", "--whitespace=nowarn", stdin=stored.content)
            except GitError:
                return False
            return not git.text("diff-index", "--cached", self.id)

    def equals(self, stored: Patch) -> bool:
        return stored.message == self.patch.message and self.has_tree_of(stored)


def read_commits(checkout: Checkout) -> list[Commit]:
    git, span = checkout.git, f"{BASE_REF}..HEAD"
    checkout.require_settled()
    if dirty := git.lines("status", "--porcelain"):
        raise ToolError(
            f"{checkout.folder} has changes that are in no commit: "
            f"{name_some(line.split(maxsplit=1)[1] for line in dirty)}. Commit or discard them."
        )
    if git.lines("rev-list", "--merges", span):
        raise ToolError("The checkout has a merge commit. Flatten it with `git rebase upstream`.")
    commits = [_read_commit(git, commit) for commit in git.lines("rev-list", "--reverse", span)]
    series = Series(checkout.release.version, tuple(commit.patch for commit in commits))
    for patch in series.patches:
        upstream_files = [c.path for c in patch.changes if c.path in series.upstream_paths]
        if patch.is_core and upstream_files:
            raise ToolError(
                f"{patch.name} changes upstream's {name_some(upstream_files)}, so it cannot serve "
                "every release. Move that change to a patch under hooks/ or fixes/."
            )
    return commits


def read_base(checkout: Checkout, paths: tuple[str, ...]) -> Files:
    """These files of the checkout's stock release."""
    files: Files = dict.fromkeys(paths)
    git = checkout.git
    for row in git.lines("ls-tree", BASE_REF, "--", *(PACKAGE_PREFIX + path for path in paths)):
        _, _, blob, path = row.split(maxsplit=3)
        files[path.removeprefix(PACKAGE_PREFIX)] = git.run("cat-file", "blob", blob)
    return files


def _read_commit(git: Git, commit: str) -> Commit:
    message = git.text("log", "-1", "--format=%B", commit)
    subject = message.partition("\n")[0]
    if subject.startswith(("fixup! ", "squash! ", "amend! ")):
        raise ToolError(f"'{subject}' is not squashed. Run `git rebase -i --autosquash upstream`.")
    if _ENDS_A_MAIL_BODY.search(message):
        raise ToolError(
            f"The message of '{subject}' has a line that `git am` would take for the start of "
            "the diff (`---`, `diff -` or `Index:`). Indent or reword that line."
        )
    topic = re.sub(r"[^a-z0-9]+", "-", subject.partition(":")[0].lower()).strip("-")
    body = message.partition("\n")[2]
    file, releases = TRAILER.search(body), _RELEASES_TRAILER.search(body)
    mail = Patch(file[1] if file else f"{topic}.patch", git.run(*_FORMAT_PATCH, commit))
    if not git.lines("diff-tree", "--no-commit-id", commit):
        raise ToolError(f"'{subject}' changes nothing. Drop it with `git rebase -i upstream`.")
    if b"\r\n" in mail.diff:
        raise ToolError(f"'{subject}' has CRLF line ends. Convert its files to LF and amend it.")
    if _CONFLICT_MARKER.search(mail.diff):
        raise ToolError(f"'{subject}' still has conflict markers. Resolve them and amend it.")
    header = _RELEASES_TRAILER.sub("", TRAILER.sub("", mail.header))
    header = re.sub(r"\n{3,}", "\n\n", header).rstrip()
    patch = Patch(mail.name, f"{header}\n\n".encode() + mail.diff)
    return Commit(git, commit, patch, releases[1] if releases else None)

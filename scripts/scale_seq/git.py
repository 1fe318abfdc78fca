"""Run git so that the caller's environment and settings cannot change the result."""

from __future__ import annotations

import hashlib
import os
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from scale_seq.errors import ToolError

TOOL_NAME = "scale-seq"
TOOL_EMAIL = "scale-seq@localhost"
TOOL_COMMITTER = {"GIT_COMMITTER_NAME": TOOL_NAME, "GIT_COMMITTER_EMAIL": TOOL_EMAIL}
_TOOL_AUTHOR = {"GIT_AUTHOR_NAME": TOOL_NAME, "GIT_AUTHOR_EMAIL": TOOL_EMAIL}

# What a user's own repository still needs. The other GIT_ variables, which hooks and CI set,
# would point git at another repository.
_USER_VARIABLES = ("GIT_CONFIG", "GIT_COMMITTER_", "GIT_EXEC_PATH")


class GitError(ToolError):
    """git exited with a failure. `detail` is what it said."""

    def __init__(self, command: str, folder: Path, detail: str) -> None:
        super().__init__(f"`git {command}` failed in {folder}: {detail}")
        self.detail = detail


@dataclass(frozen=True)
class Git:
    """git in one folder.

    By default it reads no user settings and looks for no repository above the folder: inside an
    unrelated repository, `git apply` would skip every file and report success. With
    `users_repository` it does both.
    """

    folder: Path
    users_repository: bool = False
    variables: Mapping[str, str] = field(default_factory=dict)

    def run(self, *args: str, stdin: bytes = b"") -> bytes:
        try:
            done = subprocess.run(
                ["git", "-C", str(self.folder), "-c", "core.quotePath=false", *args],
                input=stdin,
                capture_output=True,
                env=self._environment(),
                check=False,
            )
        except FileNotFoundError:
            raise ToolError("git is not on PATH. Install git, then run this again.") from None
        if done.returncode:
            detail = (done.stderr or done.stdout).decode(errors="replace").strip()
            raise GitError(args[0], self.folder, detail)
        return done.stdout

    def text(self, *args: str, stdin: bytes = b"") -> str:
        return self.run(*args, stdin=stdin).decode(errors="replace").strip()

    def lines(self, *args: str) -> list[str]:
        return self.text(*args).splitlines()

    def attempt(self, *args: str) -> str | None:
        """The command's output, or None if it fails."""
        try:
            return self.text(*args)
        except GitError:
            return None

    def _environment(self) -> dict[str, str]:
        kept = _USER_VARIABLES if self.users_repository else ("GIT_EXEC_PATH",)
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("GIT_") or name.startswith(kept)
        }
        if not self.users_repository:
            environment |= {
                **TOOL_COMMITTER,
                **_TOOL_AUTHOR,
                "GIT_CONFIG_GLOBAL": os.devnull,
                "GIT_CONFIG_NOSYSTEM": "1",
                "GIT_CEILING_DIRECTORIES": str(self.folder.resolve().parent),
                "XDG_CONFIG_HOME": os.devnull,  # Global attributes and ignore files.
            }
        return {**environment, "LC_ALL": "C", **self.variables}


def blob_id(content: bytes | None) -> str | None:
    """The id that git gives this content, as on a patch's `index` line. None stays None."""
    if content is None:
        return None
    return hashlib.sha1(b"blob %d\0" % len(content) + content, usedforsecurity=False).hexdigest()

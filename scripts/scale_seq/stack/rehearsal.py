"""Run a series through `git apply` on a scratch copy of only the files that it touches."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from scale_seq.errors import ToolError
from scale_seq.git import Git, GitError
from scale_seq.stack.patch import PACKAGE_PREFIX, Patch
from scale_seq.stack.series import Series
from scale_seq.transaction import read_if_present

# Contents by path under the package. None stands for a file that does not exist.
Files = dict[str, bytes | None]


def with_lf(content: bytes | None) -> bytes | None:
    return content and content.replace(b"\r\n", b"\n")


def rehearse(series: Series, start: Mapping[str, bytes | None]) -> list[Files]:
    """The files that each patch touches, as it leaves them, with LF line ends."""
    steps: list[Files] = []
    with tempfile.TemporaryDirectory(prefix="scale-seq-") as scratch:
        package = Path(scratch, PACKAGE_PREFIX)
        for path, content in start.items():
            if (text := with_lf(content)) is not None:
                (package / path).parent.mkdir(parents=True, exist_ok=True)
                (package / path).write_bytes(text)
        git = Git(Path(scratch))
        for batch in _batches(series.patches):
            _apply(git, batch, series.version)
            steps += [{c.path: read_if_present(package / c.path) for c in p.changes} for p in batch]
    return steps


def _batches(patches: Iterable[Patch]) -> list[list[Patch]]:
    """Runs of patches that share no file, since starting git costs more than a patch does."""
    batches: list[list[Patch]] = []
    taken: set[str] = set()
    for patch in patches:
        paths = {change.path for change in patch.changes}
        if not batches or paths & taken or not batches[-1][-1].content.endswith(b"\n"):
            batches.append([])
            taken.clear()
        batches[-1].append(patch)
        taken |= paths
    return batches


def _apply(git: Git, batch: list[Patch], version: str) -> None:
    """git takes a batch whole or not at all. One at a time then finds the patch at fault."""
    try:
        git.run("apply", "--whitespace=nowarn", stdin=b"".join(p.content for p in batch))
    except GitError as error:
        if len(batch) == 1:
            raise ToolError(
                f"{batch[0].name} does not apply to sglang {version} "
                f"({'; '.join(error.detail.splitlines())}). No file was changed. Restore "
                "the patch, or reinstall sglang-scale-seq."
            ) from None
        for patch in batch:
            _apply(git, [patch], version)

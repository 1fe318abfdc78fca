"""Run a series through `git apply` on a scratch copy of only the files that it touches."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from pathlib import Path

from scale_seq.errors import ToolError
from scale_seq.git import Git, GitError
from scale_seq.stack.patch import PACKAGE_PREFIX
from scale_seq.stack.series import Series
from scale_seq.transaction import read_if_present

# Contents by path under the package. None stands for a file that does not exist.
Files = dict[str, bytes | None]


def with_lf(content: bytes | None) -> bytes | None:
    return content and content.replace(b"\r\n", b"\n")


def rehearse(series: Series, start: Mapping[str, bytes | None]) -> list[Files]:
    """The files that each patch touches, as it leaves them, with LF line ends."""
    steps = []
    with tempfile.TemporaryDirectory(prefix="scale-seq-") as scratch:
        package = Path(scratch, PACKAGE_PREFIX)
        for path, content in start.items():
            if (text := with_lf(content)) is not None:
                (package / path).parent.mkdir(parents=True, exist_ok=True)
                (package / path).write_bytes(text)
        for patch in series.patches:
            try:
                Git(Path(scratch)).run("apply", "--whitespace=nowarn", stdin=patch.content)
            except GitError as error:
                raise ToolError(
                    f"{patch.name} does not apply to sglang {series.version} "
                    f"({'; '.join(error.detail.splitlines())}). No file was changed. Restore "
                    "the patch, or reinstall sglang-scale-seq."
                ) from None
            steps.append({c.path: read_if_present(package / c.path) for c in patch.changes})
    return steps

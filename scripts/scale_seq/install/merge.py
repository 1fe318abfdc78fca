"""Three-way merges of one file, by `git merge-file`. None stands for a file that is absent."""

from __future__ import annotations

import re
import tempfile
from pathlib import Path

from scale_seq.git import Git, GitError, blob_id

_MARKER_SIZE = 41  # Longer than a rule that a docstring would hold by chance, and odd.
_CONFLICT = re.compile(
    rb"^<{%d} .*?\n(.*?)^\|{%d} .*?\n(.*?)^={%d}\r?\n(.*?)^>{%d} .*?\n" % ((_MARKER_SIZE,) * 4),
    re.MULTILINE | re.DOTALL,
)


class Conflict(Exception):
    """Both sides changed the same lines. `forced` has our side of those, and both of the rest."""

    def __init__(self, forced: bytes | None) -> None:
        self.forced = forced


def unix(content: bytes | None) -> bytes | None:
    """With LF line ends, if it is a CRLF file. A stray CRLF is part of someone's line."""
    return content.replace(b"\r\n", b"\n") if content and _is_crlf(content) else content


def ended_like(model: bytes | None, content: bytes | None) -> bytes | None:
    return content.replace(b"\n", b"\r\n") if content and model and _is_crlf(model) else content


def has_blob(content: bytes | None, blob: str | None) -> bool:
    return blob_id(content) == blob or blob_id(unix(content)) == blob


def merge(
    current: bytes | None, before: bytes | None, after: bytes | None, *, undoing: bool = False
) -> bytes | None:
    """`current` with the change from `before` to `after`, and its own line ends.

    git calls two changes a conflict when they only touch. That is wise when our lines go in, but
    with `undoing` they are coming out, which is safe wherever they still stand together.
    """
    if current == before:
        return after
    theirs, before, after = unix(current), unix(before), unix(after)
    if after in (theirs, before):
        return current
    if theirs == before:
        return ended_like(current, after)
    if theirs is None or before is None or after is None:
        raise Conflict(ended_like(current, after))
    is_clean = True

    def settle(region: re.Match[bytes]) -> bytes:
        nonlocal is_clean
        lines = [side.splitlines(keepends=True) for side in region.groups()]
        settled = _replace_block(*lines) if undoing else None
        is_clean &= settled is not None
        return region[3] if settled is None else b"".join(settled)

    merged = ended_like(current, _CONFLICT.sub(settle, _merge_file(theirs, before, after)))
    if not is_clean:
        raise Conflict(merged)
    return merged


def _is_crlf(content: bytes) -> bool:
    return 2 * content.count(b"\r\n") > content.count(b"\n")


def _merge_file(current: bytes, before: bytes, after: bytes) -> bytes:
    sides = {"current": current, "before": before, "after": after}
    with tempfile.TemporaryDirectory(prefix="scale-seq-") as scratch:
        for name, content in sides.items():
            Path(scratch, name).write_bytes(content)
        try:
            Git(Path(scratch)).run("merge-file", "--diff3", f"--marker-size={_MARKER_SIZE}", *sides)
        except GitError:
            if not _CONFLICT.search(Path(scratch, "current").read_bytes()):
                raise Conflict(after) from None  # Not text.
        return Path(scratch, "current").read_bytes()


def _replace_block(
    theirs: list[bytes], before: list[bytes], after: list[bytes]
) -> list[bytes] | None:
    """Replace our lines, if they stand whole and once among theirs."""
    for end in (0, -1):
        while before and after and before[end] == after[end]:
            del before[end], after[end]
    starts = [i for i in range(len(theirs)) if theirs[i : i + len(before)] == before]
    if not before or len(starts) != 1:
        return None
    rest = theirs[starts[0] + len(before) :]
    if not after and _indent(rest) > _indent(before):  # Their line is inside a block of ours.
        return None
    return theirs[: starts[0]] + after + rest


def _indent(lines: list[bytes]) -> int:
    return next((len(line) - len(line.lstrip()) for line in lines if line.strip()), 0)

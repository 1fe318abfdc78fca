"""One patch file: its header, and the files that it changes."""

from __future__ import annotations

import re
from dataclasses import dataclass
from email.header import decode_header, make_header
from email.parser import HeaderParser
from functools import cached_property
from pathlib import PurePosixPath

from scale_seq.errors import ToolError
from scale_seq.git import blob_id

CORE, HOOKS, FIXES = "core", "hooks", "fixes"
RELEASE_PATCH = "release.patch"
PACKAGE_PREFIX = "python/sglang/"

_DIFF_START = re.compile(rb"^(?=diff --git )", re.MULTILINE)
_DIFFSTAT_START = re.compile(r"^---$", re.MULTILINE)
_FILE_HEADER = re.compile(
    rb"diff --git a/(?P<path>.+) b/(?P=path)\n(?:.* mode \d+\n)*"
    rb"index (?P<before>[0-9a-f]{40})\.\.(?P<after>[0-9a-f]{40})"
)


def stays_inside(path: str) -> bool:
    """Whether a relative path names something under the folder that it is joined to."""
    parsed = PurePosixPath(path)
    return bool(parsed.parts) and not parsed.is_absolute() and ".." not in parsed.parts


@dataclass(frozen=True)
class FileChange:
    path: str  # Relative to the `sglang` package.
    # The ids on the `index` line, which hold only on the release that the patch was written from.
    blob_before: str | None  # None when the patch adds the file.
    blob_after: str | None  # None when the patch deletes it.
    num_hunks: int


@dataclass(frozen=True)
class Patch:
    name: str  # The path under patches/, such as `core/model.patch`.
    content: bytes  # With LF line ends.

    @property
    def folder(self) -> str:
        return self.name.partition("/")[0]

    @property
    def is_core(self) -> bool:
        return self.folder == CORE

    @property
    def is_generated(self) -> bool:
        """Whether this is a release's own release.patch."""
        return self.folder not in (CORE, HOOKS, FIXES) and self.name.endswith(f"/{RELEASE_PATCH}")

    @property
    def header(self) -> str:
        """The mail headers and the commit message."""
        return _DIFF_START.split(self.content, maxsplit=1)[0].decode(errors="replace")

    @property
    def diff(self) -> bytes:
        return b"".join(_DIFF_START.split(self.content)[1:])

    @property
    def body(self) -> str:
        return _DIFFSTAT_START.split(self.header, maxsplit=1)[0].partition("\n\n")[2].strip()

    @property
    def message(self) -> tuple[str, str]:
        """The subject and the body, without the blank space that git drops from a commit."""
        body = re.sub(r"[ \t]+$", "", self.body, flags=re.MULTILINE)
        return self.field("Subject"), re.sub(r"\n{3,}", "\n\n", body)

    def field(self, name: str) -> str:
        """A mail header such as `Subject`, unfolded and decoded; empty if it is absent."""
        folded = HeaderParser().parsestr(self.header).get(name, "")
        return str(make_header(decode_header(folded.replace("\n", ""))))

    def retirement(self) -> list[str]:
        """The header's `Drop when:` paragraphs, each on one line."""
        paragraphs = (" ".join(text.split()) for text in self.body.split("\n\n"))
        return [text for text in paragraphs if text.startswith("Drop when:")]

    def missing_header_parts(self) -> list[str]:
        missing = [] if self.field("Subject") else ["Subject:"]
        return missing + [
            label
            for label in ("Why:", "Drop when:")
            if not re.search(rf"^{label}\s+\S", self.body, re.MULTILINE)
        ]

    @cached_property
    def changes(self) -> tuple[FileChange, ...]:
        sections = _DIFF_START.split(self.content)[1:]
        if not sections:
            raise ToolError(f"{self.name} changes no file. Restore it, or drop it from the stack.")
        return tuple(self._read_change(section) for section in sections)

    def _read_change(self, section: bytes) -> FileChange:
        found = _FILE_HEADER.match(section)
        if found is None:
            first_line = section.partition(b"\n")[0].decode(errors="replace")
            raise ToolError(
                f"{self.name} has no full `index` line under `{first_line}`. A patch must change "
                "a file's content, and be written by `scale-seq export`."
            )
        path = found["path"].decode()
        if not path.startswith(PACKAGE_PREFIX) or not stays_inside(path):
            raise ToolError(
                f"{self.name} touches {path}, which an installed sglang lacks. "
                f"Keep the patch to files under {PACKAGE_PREFIX}."
            )
        before, after = (found[side].decode() for side in ("before", "after"))
        hunks = section.partition(b"\n@@")[2]
        if not before.strip("0"):  # An edit by hand, or a merge, leaves the stated id behind.
            added = b"".join(re.findall(rb"^\+(.*\n)", hunks, re.MULTILINE))
            after = blob_id(added[:-1] if b"\n\\ " in hunks else added) or after
        return FileChange(
            path=path.removeprefix(PACKAGE_PREFIX),
            blob_before=before if before.strip("0") else None,
            blob_after=after if after.strip("0") else None,
            num_hunks=section.count(b"\n@@ "),
        )

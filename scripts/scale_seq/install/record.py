"""Which stack a tree holds, and enough of its patches to take it off again.

`apply` leaves a record among the patched files, so it travels with them into commits and clones.
released/ has the records of earlier versions' stacks, for trees that `git am` patched.
"""

from __future__ import annotations

import gzip
import json
import re
import tempfile
from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path

from scale_seq.errors import ToolError
from scale_seq.git import Git, GitError
from scale_seq.stack.patch import PACKAGE_PREFIX, stays_inside
from scale_seq.stack.series import Series

RECORD_FILE = ".scale-seq/stack.json"
_FORMAT = 1
_RELEASED = Path(__file__).with_name("released")
_DIFF_START = re.compile(r"^(?=diff --git )", re.MULTILINE)


@dataclass(frozen=True)
class Record:
    release: str
    stack: str  # The series' digest.
    patches: list[str]
    subjects: list[str]
    stock_blobs: dict[str, str | None]  # None for a file that the stack adds.
    patched_blobs: dict[str, str | None]
    diffs: dict[str, list[str]]  # For each of upstream's files, in order.

    @classmethod
    def of(cls, series: Series) -> Record:
        diffs: dict[str, list[str]] = {}
        for patch in series.patches:
            sections = _DIFF_START.split(patch.diff.decode(errors="surrogateescape"))[1:]
            for change, section in zip(patch.changes, sections, strict=True):
                if series.stock_blobs[change.path]:
                    diffs.setdefault(change.path, []).append(section)
        return cls(
            release=series.version,
            stack=series.digest,
            patches=[patch.name for patch in series.patches],
            subjects=[patch.field("Subject") for patch in series.patches],
            stock_blobs=series.stock_blobs,
            patched_blobs=series.patched_blobs,
            diffs=diffs,
        )

    @classmethod
    def parse(cls, content: bytes | None) -> Record | None:
        """None if it is absent or damaged: the files themselves then say what they can."""
        try:
            fields = json.loads(content or b"")
            if fields.pop("format") > _FORMAT:
                raise ToolError(f"A newer scale-seq wrote {RECORD_FILE}. Upgrade sglang-scale-seq.")
            record = cls(**fields)
            paths = record.stock_blobs.keys()
            is_sound = paths == record.patched_blobs.keys() and all(map(stays_inside, paths))
        except (ValueError, KeyError, TypeError, AttributeError):
            return None
        return record if is_sound else None

    @property
    def content(self) -> bytes:
        return (json.dumps({"format": _FORMAT, **asdict(self)}, indent=1) + "\n").encode()

    def patch(self, path: str, content: bytes | None, *, reverse: bool = False) -> bytes | None:
        """One of upstream's files after `git apply`, or None if its diffs do not apply."""
        if content is None or path not in self.diffs:
            return None
        diffs = self.diffs[path][::-1] if reverse else self.diffs[path]
        options = ["--whitespace=nowarn", *(["--reverse"] if reverse else [])]
        with tempfile.TemporaryDirectory(prefix="scale-seq-") as scratch:
            file = Path(scratch, PACKAGE_PREFIX, path)
            file.parent.mkdir(parents=True)
            file.write_bytes(content)
            try:
                for diff in diffs:
                    stdin = diff.encode(errors="surrogateescape")
                    Git(Path(scratch)).run("apply", *options, stdin=stdin)
            except GitError:
                return None
            return file.read_bytes() if file.exists() else None

    def accounts_for(self, path: str, before: bytes | None, after: bytes | None) -> bool:
        """Whether two versions of a file differ by just the lines that the stack changes there."""
        balance = Counter((after or b"").splitlines())
        balance.subtract((before or b"").splitlines())
        for diff in self.diffs.get(path, []):
            for line in diff.partition("\n@@")[2].encode(errors="surrogateescape").splitlines():
                balance[line[1:]] -= {b"+": 1, b"-": -1}.get(line[:1], 0)
        return not any(balance.values())


def released_records() -> list[Record]:
    files = sorted(_RELEASED.glob("*.json.gz"))
    records = (Record.parse(gzip.decompress(file.read_bytes())) for file in files)
    return [record for record in records if record]

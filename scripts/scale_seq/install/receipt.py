"""The record that `apply` leaves in a package, from which `revert` restores it."""

from __future__ import annotations

import base64
import hashlib
import json
import zlib
from dataclasses import dataclass
from typing import Any

from scale_seq.errors import ToolError
from scale_seq.git import blob_id
from scale_seq.install.target import Target
from scale_seq.stack.patch import stays_inside

RECEIPT_FILE = ".scale-seq/receipt.json"
_IGNORE_FILE = ".scale-seq/.gitignore"
_FORMAT = 1

NO_RECEIPT: dict[str, bytes | None] = {RECEIPT_FILE: None, _IGNORE_FILE: None}


class DamagedReceipt(ToolError):
    pass


@dataclass(frozen=True)
class Commits:
    """The commits that `apply --commit` made: those after `base`, up to `tip`."""

    base: str
    tip: str


@dataclass(frozen=True)
class Receipt:
    release: str
    stack: str  # The series' digest.
    patches: list[str]
    originals: dict[str, bytes | None]  # None for a file that the stack added.
    patched_blobs: dict[str, str | None]
    commits: Commits | None = None

    def as_files(self) -> dict[str, bytes | None]:
        record = {
            "format": _FORMAT,
            "release": self.release,
            "stack": self.stack,
            "patches": self.patches,
            "commits": self.commits and [self.commits.base, self.commits.tip],
            "files": {
                path: {"patched_blob": self.patched_blobs[path], "original": _pack(original)}
                for path, original in self.originals.items()
            },
        }
        text = json.dumps({**record, "checksum": _checksum(record)}, indent=1) + "\n"
        return {_IGNORE_FILE: b"*\n", RECEIPT_FILE: text.encode()}

    def changed_files(self, target: Target) -> list[str]:
        """The files that are no longer as `apply` left them."""
        return [p for p, blob in self.patched_blobs.items() if blob_id(target.read(p)) != blob]

    def is_obsolete(self, target: Target) -> bool:
        """Whether an installer or git has since replaced sglang: no trace of a hook is left."""
        changed = self.changed_files(target)
        hooked = [path for path, original in self.originals.items() if original is not None]
        return bool(hooked) and all(
            path in changed and b"scale_seq" not in (target.read(path) or b"") for path in hooked
        )


def read_receipt(target: Target) -> Receipt | None:
    content = target.read(RECEIPT_FILE)
    if content is None:
        return None
    file = target.package / RECEIPT_FILE
    try:
        record = json.loads(content)
        if record["format"] > _FORMAT:
            raise ToolError(f"A newer scale-seq wrote {file}. Upgrade sglang-scale-seq.")
        files = record["files"]
        if record.pop("checksum") != _checksum(record) or not all(map(stays_inside, files)):
            raise ValueError("the receipt was altered")
        return Receipt(
            release=record["release"],
            stack=record["stack"],
            patches=record["patches"],
            originals={path: _unpack(entry["original"]) for path, entry in files.items()},
            patched_blobs={path: entry["patched_blob"] for path, entry in files.items()},
            commits=Commits(*record["commits"]) if record["commits"] else None,
        )
    except (ValueError, KeyError, TypeError, zlib.error):
        raise DamagedReceipt(
            f"The receipt {file} is damaged. Run `scale-seq revert --force`, which works the "
            "stock files out from the patches instead."
        ) from None


def _checksum(record: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()


def _pack(content: bytes | None) -> str | None:
    return None if content is None else base64.b64encode(zlib.compress(content, 1)).decode()


def _unpack(text: str | None) -> bytes | None:
    return None if text is None else zlib.decompress(base64.b64decode(text))

"""What `apply` found in a package and left there, from which `revert` restores it. Untracked."""

from __future__ import annotations

import base64
import hashlib
import json
import zlib
from dataclasses import dataclass
from typing import Any

from scale_seq.errors import ToolError
from scale_seq.install.record import RECORD_FILE
from scale_seq.install.target import Target
from scale_seq.stack.patch import stays_inside

RECEIPT_FILE = ".scale-seq/receipt.json"
_IGNORE_FILE = ".scale-seq/.gitignore"
_IGNORED = f"*\n!{RECORD_FILE.rpartition('/')[2]}\n".encode()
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
    patched: dict[str, bytes]  # What later edits are told from. scale-seq 0.1.0 kept none.
    commits: Commits | None = None

    def as_files(self) -> dict[str, bytes | None]:
        record = {
            "format": _FORMAT,
            "release": self.release,
            "stack": self.stack,
            "patches": self.patches,
            "commits": self.commits and [self.commits.base, self.commits.tip],
            "files": {
                path: {
                    "patched_blob": self.patched_blobs[path],
                    "original": _pack(original),
                    "patched": _pack(self.patched.get(path)),
                }
                for path, original in self.originals.items()
            },
        }
        text = json.dumps({**record, "checksum": _checksum(record)}, indent=1) + "\n"
        return {_IGNORE_FILE: _IGNORED, RECEIPT_FILE: text.encode()}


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
            patched={p: text for p, e in files.items() if (text := _unpack(e.get("patched")))},
            commits=Commits(*record["commits"]) if record["commits"] else None,
        )
    except (ValueError, KeyError, TypeError, AttributeError, zlib.error):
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

"""Read a fork's tree: a git checkout, a source tree or an installed package. It is not changed."""

from __future__ import annotations

import os
import zipfile
from pathlib import Path

from scale_seq.git import blob_id
from scale_seq.install.target import Target
from scale_seq.stack.series import Stack


def base_release(stack: Stack, fork: Target) -> str:
    """The supported release that the fork states, or else that has most of its patched files."""
    stated = fork.installed_version()
    if stated in stack.releases:
        return str(stated)
    claimed = fork.claimed_version()

    def likeness(version: str) -> tuple[float, bool]:
        series = stack.series(version)
        same = [
            blob_id(_with_lf(fork.read(path) or b""))
            in (series.stock_blobs[path], series.patched_blobs[path])
            for path in series.upstream_paths
        ]
        return sum(same) / max(len(same), 1), version == claimed

    return max(stack.releases, key=likeness)


def pack(fork: Target, archive_file: Path) -> None:
    """Write the fork's files as they are on disk, committed or not, laid out as in a wheel."""
    with zipfile.ZipFile(archive_file, "w") as archive:
        for folder, subfolders, names in os.walk(fork.package):
            subfolders[:] = [n for n in subfolders if n != "__pycache__" and not n.startswith(".")]
            for file in (Path(folder, name) for name in names):
                if file.is_file() and file.suffix != ".so" and not file.name.startswith("."):
                    entry = zipfile.ZipInfo(f"sglang/{file.relative_to(fork.package).as_posix()}")
                    entry.external_attr = file.stat().st_mode << 16
                    content = file.read_bytes()
                    archive.writestr(entry, _with_lf(content) if file.suffix == ".py" else content)


def _with_lf(content: bytes) -> bytes:
    return content.replace(b"\r\n", b"\n")

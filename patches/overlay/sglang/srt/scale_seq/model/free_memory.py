"""How much host memory this process may still take before it is killed."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

# A cgroup's mount, its files for the limit and the usage, and the prefix in its memory.stat.
_V2 = ("sys/fs/cgroup", "memory.max", "memory.current", "")
_V1 = ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_")


def free_host_bytes(root: Path = Path("/")) -> int:
    """What the host has free, or less where a container or any cgroup above it has less."""
    return min([int(psutil.virtual_memory().available), *_room_in_cgroups(root)])


def _room_in_cgroups(root: Path) -> Iterator[int]:
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, *names = _V1 if controllers else _V2
        # A container may be told its path on the host, and yet have its own cgroup at the mount.
        own = PurePosixPath(path.lstrip("/"))
        for group in (own, *own.parents):
            if (room := _room(root / mount / group, *names)) is not None:
                yield room


def _room(folder: Path, limit_file: str, usage_file: str, prefix: str) -> int | None:
    """None without a limit. Cached files count as used, but the kernel would drop them."""
    try:
        limit, usage = (int((folder / name).read_text()) for name in (limit_file, usage_file))
    except (OSError, ValueError):  # no such cgroup, or "max"
        return None
    stat = folder / "memory.stat"
    counts = dict(map(str.split, stat.read_text().splitlines())) if stat.exists() else {}
    cached = sum(int(counts.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
    return max(limit - usage + cached, 0)

"""Which servers may keep pages in files."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sglang.srt.scale_seq.compat.release import RELEASE
from sglang.srt.scale_seq.compat.releases import within
from sglang.srt.scale_seq.errors import Refused

if TYPE_CHECKING:
    from sglang.srt.server_args import ServerArgs

_FLAG = "--hicache-storage-backend"


def check_flags(args: ServerArgs) -> None:
    if args.hicache_storage_backend is None:
        return
    if not (within("==0.5.17") or within(">=1.0.1")):
        raise Refused(f"{_FLAG} is not supported on sglang {RELEASE}; use 0.5.17 or 1.0.1.")
    if not args.enable_hierarchical_cache:
        raise Refused(f"{_FLAG} does nothing alone; add --enable-hierarchical-cache.")
    if args.pp_size > 1:  # a stage's KV depends on weights that it cannot see
        raise Refused(f"{_FLAG} is not supported with --pp-size; launch without one of the two.")

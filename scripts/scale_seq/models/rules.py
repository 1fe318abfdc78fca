"""The server's own rules, imported from the overlay that came with this package."""

from __future__ import annotations

from typing import TYPE_CHECKING

from scale_seq.stack.new_files import OUR_PACKAGE, OVERLAY
from scale_seq.stack.series import DEFAULT_PATCHES

if TYPE_CHECKING:
    from sglang.srt.scale_seq.rules import budgets, cards, checkpoint, features, hub, kv, pool_split
else:
    __path__ = [str(DEFAULT_PATCHES / OVERLAY / OUR_PACKAGE / "rules")]
    from scale_seq.models.rules import budgets, cards, checkpoint, features, hub, kv, pool_split

__all__ = ["budgets", "cards", "checkpoint", "features", "hub", "kv", "pool_split"]

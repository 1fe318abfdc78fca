"""Keep real servers under a seeded mix of requests, and compare every answer with the reference."""

from support.soak.plans import ENV, FLAGS
from support.soak.run import short_soak
from support.soak.shelf import ROOM

__all__ = ["ENV", "FLAGS", "ROOM", "short_soak"]

"""Keep real servers under a seeded mix of requests, and compare every answer with the reference."""

from support.soak.plans import ENV, FLAGS
from support.soak.run import short_soak

__all__ = ["ENV", "FLAGS", "short_soak"]

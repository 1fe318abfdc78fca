"""The patches/ folder, and the checkouts in which it is edited."""

from scale_seq.moved import forward

__getattr__ = forward(__name__, "Stack", "Series", "Release", "DEFAULT_PATCHES")

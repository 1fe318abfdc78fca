"""Carrying the stack to another release or a fork."""

from scale_seq.moved import forward

__getattr__ = forward(__name__, "rebase", "recheck", "RebaseReport", "PatchResult", "Verdict")

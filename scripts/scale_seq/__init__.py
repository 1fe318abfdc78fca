"""Apply, test and rebase the patches that make sglang serve Hidden Decoding models."""

__version__ = "0.3.0"

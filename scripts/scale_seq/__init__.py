"""Apply, test and rebase the patches that make sglang serve Hidden Decoding models."""

import sys

from scale_seq.moved import Aliases

__version__ = "0.2.0"

sys.meta_path.append(Aliases())

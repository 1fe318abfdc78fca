"""Apply, test and rebase the patches that make sglang serve Hidden Decoding models."""

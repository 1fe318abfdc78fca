"""Interleaves prefill chunks with decode steps, so that a long prompt freezes no streamed reply."""

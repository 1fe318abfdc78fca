"""Attention over wide slots: one backend for each kernel library."""

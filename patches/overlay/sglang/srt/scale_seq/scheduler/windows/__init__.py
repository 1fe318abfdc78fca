"""Sliding windows: when their KV is freed, and the pool that it is freed to."""

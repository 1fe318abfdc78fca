"""Checkpoints, the reference, and real servers for the tests."""

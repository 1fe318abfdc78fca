"""Sharing memory with an RL trainer: release and resume, and the checker of its updates."""

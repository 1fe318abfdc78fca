"""Putting the stack onto an sglang, and taking it off."""

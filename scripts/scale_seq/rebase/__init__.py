"""Carrying the stack to another release or a fork."""

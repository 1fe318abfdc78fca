"""Changing the weights of a running server."""

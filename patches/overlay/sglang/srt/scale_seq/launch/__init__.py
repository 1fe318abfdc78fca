"""Applies the rules to a server's arguments.

sglang's defaults are in tokens, so a default chunk would need n times the activation memory that
is reserved for it. A feature that assumes one row a token would silently answer wrongly.
"""

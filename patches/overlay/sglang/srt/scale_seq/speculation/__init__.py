"""Speculative decoding: a draft proposes a chain of tokens, and one decode step verifies them all.

sglang's workers verify trees, which need a mask over rows. They cannot switch themselves off, and
in 0.5.17 they do not keep the target's distribution.

Drop when: sglang's workers serve a token of several rows.
"""

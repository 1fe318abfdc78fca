"""Speculative decoding: a draft proposes a chain of tokens, and one step checks them all."""

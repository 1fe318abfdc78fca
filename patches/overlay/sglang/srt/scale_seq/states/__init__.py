"""The model's states at chosen layers, for an EAGLE3 draft and for training one.

sglang returns only the last layer's states, as JSON, and loses those of a reused prefix.

Drop when: sglang keeps a token's states with its KV, and can return them as tensors.
"""

"""Hidden Decoding ("scale_seq") models: each token becomes n rows.

One KV slot holds all n rows of a token, so the scheduler, the caches and the API count tokens.
Rows exist only inside the model's body and the attention backends.

Drop when: sglang ships the architecture, and the parity tests pass on it.
"""

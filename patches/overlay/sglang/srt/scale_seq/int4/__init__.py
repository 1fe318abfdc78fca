"""4-bit KV: `--kv-cache-dtype int4`.

n rows a token take n times the KV, and reading it is most of a large decode step. On Hopper,
sglang's 4-bit pool dequantises a whole layer at each read.

Drop when: sglang has a 4-bit pool that its kernels read as it is, with n rows a slot.
"""

"""Triton kernels. Every offset into the KV pool or an embedding table is 64 bits wide."""

"""Triton kernels, each tested against plain torch.

A decode step of one request is n rows, so launches and reading the weights are most of its time.

Drop when: sglang has kernels that store n rows a slot, and `make bench` shows them to be as fast.
"""

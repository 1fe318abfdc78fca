"""Serves quantised checkpoints: through sglang's kernels on a GPU, and dequantised on the CPU.

sglang reads the lists of skipped layers differently in each release, rounds per-tensor FP8 a
second time, and has no CPU kernels for these schemes.
"""

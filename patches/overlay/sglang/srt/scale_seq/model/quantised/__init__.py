"""Serves quantised checkpoints: as they are on a GPU, and dequantised on the CPU.

sglang reads the lists of skipped layers differently in each release, rounds per-tensor FP8 a
second time, and has no CPU kernels for these schemes.
"""

"""Serves quantised checkpoints: through sglang's kernels on a GPU, and dequantised on the CPU."""

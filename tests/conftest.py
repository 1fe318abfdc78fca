import os

import pytest

# Set before anything imports sglang, for the tests that use it in-process.
os.environ.setdefault("SGLANG_HOST_IP", "127.0.0.1")
os.environ.setdefault("HOST_IP", "127.0.0.1")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
os.environ.setdefault("OMP_NUM_THREADS", "1")

pytest.register_assert_rewrite("support")


def pytest_configure(config):
    """Without the GPU tests, the sglang that tests import is the CPU one, kernels included."""
    wanted = config.option.markexpr.replace("not gpu_8b", "").replace("not gpu", "")
    if "gpu" not in wanted:
        os.environ.update(SGLANG_USE_CPU_ENGINE="1", TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")

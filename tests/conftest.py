import os
import random

import pytest

from scale_seq.serving.local import CPU_ENGINE, LOOPBACK

# Set before anything imports sglang, for the tests that use it in-process.
for name, value in {**LOOPBACK, "OMP_NUM_THREADS": "1"}.items():
    os.environ.setdefault(name, value)

pytest.register_assert_rewrite("support", "speculation.routes")


def pytest_configure(config):
    """Without the GPU tests, the sglang that tests import is the CPU one, kernels included."""
    wanted = config.option.markexpr.replace("not gpu_8b", "").replace("not gpu", "")
    if "gpu" not in wanted:
        os.environ.update(CPU_ENGINE)


def pytest_ignore_collect(collection_path, config):
    """Import only the modules that can hold such a mark. A GPU runner may lack the rest's needs."""
    wanted = config.option.markexpr
    if wanted in ("gpu", "gpu_8b", "short") and collection_path.match("test_*.py"):
        files = (collection_path, collection_path.with_name("conftest.py"))
        if not any(
            file.exists() and f"mark.{wanted}".encode() in file.read_bytes() for file in files
        ):
            return True


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") or item.get_closest_marker("gpu_8b"):
        import torch

        if not torch.cuda.is_available():
            pytest.fail("GPU tests were asked for, but torch finds no GPU", pytrace=False)


@pytest.fixture(scope="module")
def pair_servers(tmp_path_factory):
    """Starts prefill and decode servers in a private network, and stops them after the module."""
    from support.pairs import PairServers  # it imports torch, which most modules can do without

    with PairServers(tmp_path_factory.mktemp("pair")) as servers:
        yield servers


@pytest.fixture(scope="session")
def fleet(request, tmp_path_factory):
    import torch

    from support.fleet import SERVER_BYTES, Fleet

    capacity = max(1, torch.cuda.get_device_properties(0).total_memory // SERVER_BYTES)
    fleet = Fleet(request.session.items, tmp_path_factory.mktemp, capacity)
    try:
        fleet.start_ahead()
        yield fleet
    finally:
        fleet.close()


@pytest.fixture
def served(fleet, request):
    """See `support.fleet.serving`."""
    setup = request.param
    try:
        server = fleet.server(setup)
        yield server, setup.reference(server)
    finally:
        fleet.release(setup, request.node)


@pytest.fixture
def rng(request):
    return random.Random(request.node.name)

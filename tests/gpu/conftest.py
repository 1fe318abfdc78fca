import pytest
import torch

from support.fleet import Fleet

SERVER_BYTES = 3 * 2**30  # a tiny server, nearly all of it CUDA's own


@pytest.fixture(scope="session")
def gpu():
    if not torch.cuda.is_available():
        pytest.fail("GPU tests were asked for, but torch finds no GPU", pytrace=False)


@pytest.fixture(scope="session", autouse=True)
def fleet(gpu, request, tmp_path_factory):
    capacity = max(1, torch.cuda.get_device_properties(0).total_memory // SERVER_BYTES)
    fleet = Fleet(request.session.items, tmp_path_factory.mktemp, capacity)
    try:
        fleet.start_ahead()
        yield fleet
    finally:
        fleet.close()


@pytest.fixture
def served(fleet, request):
    setup = request.param
    try:
        server = fleet.server(setup)
        yield server, setup.reference(server)
    finally:
        fleet.release(setup, request.node)

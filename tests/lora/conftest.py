import pytest

from support import adapters, scenarios
from support.server import ADMIN, Server
from support.talker import Talker

FLAGS = (
    f"--chunked-prefill-size 32 {scenarios.SMALL_POOL} 384 --enable-mixed-chunk "
    "--enable-streaming-session --enable-memory-saver --served-model-name base"
)


@pytest.fixture(scope="package")
def talker(tmp_path_factory):
    return Talker(tmp_path_factory.mktemp("lora") / "model", 3)


@pytest.fixture(scope="package")
def model(talker):
    return talker.folder


@pytest.fixture(scope="package")
def server(model):
    with Server(model, model.parent, f"{FLAGS} {adapters.prepare(model)}", env=ADMIN) as server:
        yield server


@pytest.fixture(scope="package")
def mixed(talker):
    return adapters.Mixed(talker)

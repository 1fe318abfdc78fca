import uuid
from contextlib import contextmanager

import pytest

from support.parity import FLOAT32, assert_matches
from support.scenarios import SMALL_POOL
from support.server import ADMIN, Server
from support.talker import Talker

FLAGS = (
    f"{SMALL_POOL} 384 --page-size 4 --chunked-prefill-size 32 --enable-mixed-chunk "
    f"--enable-return-hidden-states --admin-api-key {ADMIN['SGLANG_ADMIN_API_KEY']}"
)


@pytest.fixture(scope="package")
def talker(tmp_path_factory):
    return Talker(tmp_path_factory.mktemp("talker"), 4)


@pytest.fixture(scope="package")
def shared_server(talker, tmp_path_factory):
    with Server(talker.folder, tmp_path_factory.mktemp("inputs"), FLAGS, env=ADMIN) as server:
        yield server


@pytest.fixture
def server(shared_server, talker):
    """Whatever a test sends, afterwards the server answers rightly and holds no slot."""
    yield shared_server
    assert_matches(talker, [shared_server.generate([1, 2, 3], 2)], FLOAT32)
    shared_server.assert_idle()


@pytest.fixture
def traffic(server):
    """While it is entered, another request decodes."""

    @contextmanager
    def decoding():
        sampling = {"max_new_tokens": 300, "temperature": 0, "ignore_eos": True}
        named = {"rid": uuid.uuid4().hex}
        body = {"input_ids": [5], "sampling_params": sampling, "stream": True, **named}
        server.post("/slow_down", {"forward_sleep_time": 0.02})
        with server.post("/generate", body, stream=True) as stream:
            lines = stream.iter_lines(chunk_size=None)
            next(lines)
            try:
                yield
            finally:
                server.post("/abort_request", named)
                server.post("/slow_down", {"forward_sleep_time": None})
            *_, last = (line for line in lines if line.startswith(b"data: {"))
            assert b'"abort"' in last, f"the traffic ended too soon: {last}"

    return decoding

"""Every rank and replica sees a session, and an update under traffic, in the same way."""

import time

import pytest

from support import parallel
from support.checkpoints import write_checkpoint
from support.in_flight import Running, slowed
from support.parity import FLOAT32, assert_matches
from support.reference import Reference
from support.server import ADMIN, Server
from support.sessions import Chat, refusal
from support.trainer import PROMPT, Trainer, assert_accepted

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["TP", "PP", "DP"])
def server(request, tmp_path_factory):
    streams, differences, flags = getattr(parallel, request.param)
    folder = tmp_path_factory.mktemp("ranks")
    model = write_checkpoint(folder / "model", streams, **differences)
    flags += " --enable-streaming-session --max-total-tokens 192"
    env = parallel.cpu_ranks(tp_size=2 if request.param == "TP" else 1, num_ranks=2)
    with Server(model, folder, flags, env=env | ADMIN) as server:
        yield server


def test_a_session_keeps_its_history_and_gives_way(server):
    chat = Chat(server, streaming=True)
    for length in (100, 3, 3):
        chat.say(length)
    other = server.generate(PROMPT + PROMPT[:30], 4)
    chat.say(3)
    chat.turns.append(other)
    chat.check()


def test_a_session_times_out(server):
    chat = Chat(server, streaming=True, timeout=3)
    chat.say(10)
    time.sleep(6)
    assert "timed out" in refusal(server, [1], id=chat.id)
    chat.check()


def test_an_update_comes_between_requests(server, tmp_path):
    trainer = Trainer(server, tmp_path, FLOAT32)
    new = trainer.save(trainer.tensors(2))
    with slowed(server):
        running = Running(server, PROMPT[:9], 10)
        Running(server, PROMPT, 25).response.close()
        assert_accepted(trainer.from_path(new))
    assert_matches(Reference(server.model), [running.result()], FLOAT32)
    later = [server.generate(PROMPT, 3, score_from=-1) for _ in range(2)]
    assert_matches(Reference(new), later, FLOAT32)
    assert_accepted(trainer.from_path(server.model))

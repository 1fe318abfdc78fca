"""A short soak. `make soak` runs a long one."""

import pytest

from support import soak
from support.checkpoints import write_checkpoint
from support.reference import SwappedStreams
from support.server import Server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("soak")
    model = write_checkpoint(folder / "model", 4)
    with Server(model, folder, soak.FLAGS["cpu"], env=soak.ENV) as server:
        yield server


def test_short_soak(server):
    soak.short_soak(server, num_requests=200, seed=1)


def test_a_failure_names_wrong_answers_missing_events_and_the_seed(server):
    with pytest.raises(AssertionError) as failure:
        soak.short_soak(server, num_requests=2, seed=7, reference_class=SwappedStreams)
    for part in ("answers differ from the reference", "never happened: retractions", "--seed 7"):
        assert part in str(failure.value)

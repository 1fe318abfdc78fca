"""`scale-seq verify` against a GPU's own rounding."""

from contextlib import ExitStack

import pytest

from models.helpers import scale_seq
from support.checkpoints import write_checkpoint
from support.fleet import Setup

pytestmark = pytest.mark.gpu

PRECISIONS = ["", "--quantization fp8", "--kv-cache-dtype fp8_e4m3"]


def test_each_precision_matches_its_checkpoint_and_no_other(tmp_path_factory):
    other = write_checkpoint(tmp_path_factory.mktemp("other"), 4, seed=1)
    with ExitStack() as running:
        servers = []
        for flags in PRECISIONS:
            servers.append(Setup("verify", 4, flags).start(tmp_path_factory.mktemp("verify")))
            running.callback(servers[-1].stop)
        for server in servers:
            printed = scale_seq("verify", server.model, "--url", server.wait().url).stdout
            print(printed)
            assert "tokens reused" in printed
            scale_seq("verify", other, "--url", server.url, code=1)

"""`scale-seq verify` against a GPU's own rounding, on the servers of the parity and FP8 tests."""

import pytest

from models.helpers import read_config, scale_seq
from support.checkpoints import write_checkpoint
from support.fleet import serving

# By the names under which pytest imports them: a second import would make other servers.
from tests.gpu.test_fp8 import QUANTISERS
from tests.gpu.test_parity import SETUPS

pytestmark = pytest.mark.gpu


@serving(SETUPS[1], *QUANTISERS)
def test_each_precision_matches_its_checkpoint_and_no_other(served, tmp_path):
    server, _ = served
    printed = scale_seq("verify", server.model, "--url", server.url).stdout
    print(printed)
    assert "tokens reused" in printed

    other = write_checkpoint(tmp_path, read_config(server.model)["scale_seq_times"] + 1, seed=1)
    assert "MISMATCH in prefill" in scale_seq("verify", other, "--url", server.url, code=1).stdout
    server.assert_idle()

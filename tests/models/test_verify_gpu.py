"""`scale-seq verify` against a GPU's own rounding, on the servers of the parity and FP8 tests."""

import pytest

from support.checkpoints import write_checkpoint
from support.commands import read_config, scale_seq
from support.fleet import serving
from tests.parity.test_parity_gpu import SETUPS

# By the names under which pytest imports them: a second import would make other servers.
from tests.quantised.test_fp8_gpu import QUANTISERS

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

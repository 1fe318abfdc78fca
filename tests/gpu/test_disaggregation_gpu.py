"""A prefill and a decode server on one card: KV moves between GPU pools, and graphs read it."""

import contextlib

import pytest

from support import pairs
from support.checkpoints import write_checkpoint
from support.fleet import GPU_FLAGS
from support.parity import BFLOAT16
from support.reference import Reference

pytestmark = pytest.mark.gpu


def test_transfers_in_a_private_network(tmp_path):
    pairs.run_isolated(f"{__file__}::TestTransfers", "gpu", tmp_path)


class TestTransfers:
    __test__ = pairs.ISOLATED

    def test_matches_the_reference(self, tmp_path):
        model = write_checkpoint(tmp_path / "model", 4)
        with contextlib.ExitStack() as stack:
            servers = []
            for start in (pairs.start_prefill, pairs.start_decode):
                servers.append(start(model, tmp_path, GPU_FLAGS, device="cuda"))
                stack.callback(servers[-1].stop)
            pair = pairs.Pair(*servers)
            pair.check(Reference(model), BFLOAT16)
            assert pair.decode.metric("cuda_graph_passes_total", "decode_cuda_graph") > 0

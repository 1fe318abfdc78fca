"""A prefill and a decode server on one card: KV moves between GPU pools, and graphs read it."""

import pytest

from support.checkpoints import write_checkpoint
from support.fleet import GPU_FLAGS
from support.pairs import Pair
from support.parity import BFLOAT16
from support.reference import Reference

pytestmark = pytest.mark.gpu


def test_matches_the_reference(pair_servers, tmp_path):
    model = write_checkpoint(tmp_path / "model", 4)
    prefill = pair_servers.prefill(model, GPU_FLAGS, device="cuda")
    pair = Pair(prefill, pair_servers.decode(model, GPU_FLAGS, device="cuda"))
    pair.check(Reference(model), BFLOAT16)
    assert pair.decode.metric("cuda_graph_passes_total", "decode_cuda_graph") > 0

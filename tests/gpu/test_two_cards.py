"""Tensor, pipeline and data parallelism over two cards."""

import contextlib

import pytest
import torch

from support import parallel, scenarios
from support.fleet import Setup
from support.parity import BFLOAT16
from support.server import ADMIN
from support.trainer import Trainer

pytestmark = pytest.mark.gpu

SPLITS = {"tp": parallel.TP, "tp-one-kv-head": parallel.TP_ONE_KV_HEAD, "pp": parallel.PP}


@contextlib.contextmanager
def serve(layout, folder):
    """Not through the fleet, which would start the server ahead, on a host with one card too."""
    if torch.cuda.device_count() < 2:
        pytest.skip(f"needs two GPUs, and this host has {torch.cuda.device_count()}")
    streams, differences, flags = layout
    # The fleet's servers use only the first card, and sglang wants the two equally free.
    env = {"SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK": "0"}
    flags += f" {scenarios.SMALL_POOL} 1024"
    setup = Setup("two-cards", streams, flags, env | ADMIN, differences)
    with setup.start(folder) as server:
        yield server, setup.reference(server)


@pytest.mark.parametrize("name", SPLITS)
def test_split_model(name, tmp_path):
    with serve(SPLITS[name], tmp_path) as (server, reference):
        assert server.log.count("are in pinned host memory") == server.info["tp_size"]
        for scenario in scenarios.ALL:
            scenarios.check(scenario, server, reference, BFLOAT16)
        trainer = Trainer(server, tmp_path, BFLOAT16)
        for route in ("from_disk",) if name == "pp" else ("from_disk", "from_tensors"):
            trainer.check_update(route)
            trainer.check_misshapen_table(route)


def test_two_replicas(tmp_path):
    with serve(parallel.DP, tmp_path) as (server, reference):
        parallel.check_both_replicas(server, reference, BFLOAT16)

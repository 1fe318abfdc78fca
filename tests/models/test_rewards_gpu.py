"""A reward model in bfloat16, with and without prefill graphs."""

import pytest
import torch

from support import rewards
from support.commands import prompts, scale_seq
from support.fleet import GPU_FLAGS
from support.parity import BFLOAT16, Gap
from support.server import Server

pytestmark = pytest.mark.gpu


def test_the_server_gives_the_references_scores(tmp_path):
    score, texts = rewards.write_reward_model(tmp_path / "model", 4), prompts(*range(1, 300, 23))
    with Server(tmp_path / "model", tmp_path, GPU_FLAGS, device="cuda") as server:
        found = rewards.classified(server, texts)
        gap = Gap.between(found.flatten(), torch.cat([score(ids) for ids in texts]))
        assert gap.within(BFLOAT16), gap
        scale_seq("verify", server.model, "--url", server.url)

"""Tensor, pipeline and data parallelism: on two cards, or with two ranks on the only one."""

import random
from dataclasses import dataclass

import pytest
import torch

from scale_seq.serving.local import SHARING_A_CARD, sharing_a_card
from support import adapters, drafts, embeds, parallel, scenarios, speculation
from support.checkpoints import write_checkpoint
from support.fleet import GPU_FLAGS, Setup, serving
from support.nodes import TwoNodes
from support.parity import BFLOAT16, assert_matches, random_prompt
from support.server import ADMIN, Server
from support.trainer import Trainer

pytestmark = pytest.mark.gpu

# The fleet's other servers use only the first card, and sglang wants the ranks equally free.
ENV = ADMIN | {"SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK": "0"}
CASCADE = {"SGLANG_SCALE_SEQ_CASCADE": "on"}


@dataclass(eq=False)
class TwoRanks(Setup):
    algorithm: str | None = None
    num_ranks = 2

    def start(self, folder):
        write = drafts.write_target if self.algorithm else write_checkpoint
        model = write(folder / "model", self.streams, **self.config)
        flags = f"{GPU_FLAGS} {scenarios.SMALL_POOL} 1024 {self.flags}"
        env, launch = ENV | self.env, Server
        if self.algorithm:
            flags += f" --page-size 16 {drafts.prepare(self.algorithm, folder / 'draft')}"
            env |= speculation.ALWAYS
        if torch.cuda.device_count() == 1 and "--dp-size" in flags:
            env |= sharing_a_card()
            flags += f" {SHARING_A_CARD}"
        elif torch.cuda.device_count() == 1:
            launch = TwoNodes
        return launch(model, folder, flags, device="cuda", env=env)


def two_ranks(name, layout, **options):
    streams, differences, flags = layout
    return TwoRanks(name, streams, flags, config=differences, **options)


TP = two_ranks("tp", parallel.TP, env=CASCADE)
SPLITS = [TP, two_ranks("tp-one-kv-head", parallel.TP_ONE_KV_HEAD), two_ranks("pp", parallel.PP)]
DRAFTED = [
    two_ranks("tp-ngram", parallel.TP, algorithm="NGRAM", env=CASCADE),
    two_ranks("tp-eagle3", (2, {"num_hidden_layers": 4}, "--tp-size 2"), algorithm="EAGLE3"),
]


def assert_graphs_replay(server, check):
    """sglang captures no prefill graphs for a pipeline."""
    before = server.graph_replays()
    check()
    decode, prefill = (now > then for now, then in zip(server.graph_replays(), before, strict=True))
    assert decode
    assert prefill or server.info["pp_size"] > 1


@serving(*SPLITS)
@pytest.mark.parametrize("scenario", scenarios.ALL)
def test_matches_the_reference(served, scenario):
    scenarios.check(scenario, *served, BFLOAT16)


@serving(*SPLITS)
def test_input_embeds(served):
    embeds.check_briefly(served[0], BFLOAT16)


@serving(TP)
def test_both_ranks_cascade(served):
    server, reference = served
    rng = random.Random(0)
    shared = random_prompt(rng, 130)
    server.generate(shared, 1)
    prompts = [shared + random_prompt(rng, 1 + index) for index in range(5)]
    assert_matches(reference, server.generate_batch(prompts, 20, score_from=-1), BFLOAT16)
    assert "cascade attention is reading shared prefixes once" in server.log


@serving(*DRAFTED)
def test_speculation(served):
    server, reference = served
    speculation.check_every_accepted_length(server, reference, BFLOAT16)
    assert_graphs_replay(server, lambda: scenarios.check(scenarios.batch, *served, BFLOAT16))
    for scenario in (scenarios.prefix_hit, scenarios.chunks, scenarios.retraction):
        scenarios.check(scenario, server, reference, BFLOAT16)
    speculation.check_sampling(server, reference, BFLOAT16, speculation.SAMPLINGS[0])


@serving(*SPLITS, DRAFTED[0])
def test_graphs_see_an_update(served, tmp_path):
    """It is each server's last test, since it leaves other weights."""
    server, _ = served
    assert server.log.count("are in pinned host memory") == server.info["tp_size"]
    trainer = Trainer(server, tmp_path, BFLOAT16)
    for route in ("from_disk",) if server.info["pp_size"] > 1 else ("from_disk", "from_tensors"):
        assert_graphs_replay(server, lambda route=route: trainer.check_update(route))
        trainer.check_misshapen_table(route)


class Adapted(adapters.AtStart, TwoRanks):
    pass


@serving(Adapted("tp-lora", 4, "--tp-size 2", CASCADE))
def test_adapters(served, tmp_path):
    server, mixed = served
    for scenario in (scenarios.batch, scenarios.chunks, scenarios.retraction):
        scenarios.check(scenario, adapters.mixing(server), mixed, BFLOAT16)
    assert_graphs_replay(server, lambda: adapters.check_no_kv_is_shared(*served, BFLOAT16))
    adapters.check_more_adapters_than_slots(server, tmp_path, BFLOAT16)


@serving(two_ranks("dp", parallel.DP))
def test_two_replicas(served):
    parallel.check_both_replicas(*served, BFLOAT16)

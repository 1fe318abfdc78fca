"""Tensor, pipeline and data parallelism agree with the reference, before and after an update."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest

from support import embeds, loading, parallel, scenarios
from support.checkpoints import table_name, write_checkpoint
from support.colocated import SAVER, Colocated
from support.in_flight import Running, slowed
from support.nodes import TwoNodes
from support.parity import FLOAT32, assert_matches, gap, random_prompt
from support.reference import Reference
from support.server import ADMIN, Server, free_port
from support.trainer import Trainer, assert_accepted, assert_rejected

pytestmark = pytest.mark.slow


@pytest.fixture(scope="class")
def server(request, tmp_path_factory):
    """Each class has one, for its `layout`."""
    streams, differences, flags = request.cls.layout
    folder = tmp_path_factory.mktemp("parallel")
    model = write_checkpoint(folder / "model", streams, **differences)
    flags += f" --chunked-prefill-size 32 {scenarios.SMALL_POOL} 384"
    env = parallel.cpu_ranks(tp_size=2 if "--tp-size" in flags else 1, num_ranks=2)
    with getattr(request.cls, "launch", Server)(model, folder, flags, env=env | ADMIN) as server:
        yield server


@pytest.fixture
def trainer(server, tmp_path):
    trainer = Trainer(server, tmp_path, FLOAT32)
    yield trainer
    assert_accepted(trainer.from_path(server.model))


class Split:
    @pytest.mark.parametrize("scenario", scenarios.ALL)
    def test_matches_the_reference(self, server, scenario):
        scenarios.check(scenario, server, Reference(server.model), FLOAT32)

    def test_input_embeds(self, server):
        embeds.check_briefly(server, FLOAT32)

    def test_update(self, trainer):
        for route in self.update_routes:
            trainer.check_update(route)
            trainer.check_misshapen_table(route)


class TestTensorParallel(Split):
    layout = (*parallel.TP[:2], f"{parallel.TP[2]} {SAVER}")
    update_routes = ("from_disk", "from_tensors", "from_bucket", "from_group")

    def test_a_trainer_shares_both_ranks(self, server, trainer):
        trainer = Colocated(server, trainer.folder / "shared", FLOAT32)
        old, name = trainer.start_from(1), table_name(1)
        trainer.checked_slime_start(old)
        trainer.assert_answers(old)
        old[name][-1] += 1  # a row of the second rank
        trainer.verl_step(old)
        assert trainer.check("compare").json()["message"].endswith(f"the snapshot: {name}.")
        trainer.assert_answers(old)

    def test_no_rank_updates_if_one_cannot(self, trainer):
        old, new = trainer.start_from(1), trainer.tensors(2)
        bad = new | {table_name(1): new[table_name(1)][1:].clone()}
        response = trainer.from_payloads([list(new.items()), list(bad.items())])
        assert_rejected(response, f"{table_name(1)} has shape")
        trainer.assert_serves(old)


class TestMoreRanksThanKvHeads(Split):
    """On two nodes, as the GPU tests run where there is one card."""

    layout, launch = parallel.TP_ONE_KV_HEAD, TwoNodes
    update_routes = ("from_disk", "from_tensors")


class TestPipelineParallel(Split):
    layout = parallel.PP
    update_routes = ("from_disk",)

    def test_no_stage_takes_an_update_from_tensors(self, trainer):
        """Only the first stage answers, so a later one could fail unseen."""
        old, new = trainer.start_from(1), trainer.tensors(2)
        for payloads in ([list(new.items())] * 2, [list(new.items()), None]):
            assert_rejected(trainer.from_payloads(payloads), "--pp-size")
        trainer.assert_serves(old)

    def test_a_request_alone_in_its_micro_batch_is_retracted(self, server):
        """A micro-batch admits without a look at what the others will need."""
        rng, new_tokens = random.Random(0), server.pool_tokens * 5 // 9
        completions = server.generate_batch([random_prompt(rng, 9) for _ in range(2)], new_tokens)
        assert [len(c.output) for c in completions] == [new_tokens] * 2
        assert any(c.meta["num_retractions"] for c in completions)
        assert_matches(Reference(server.model), completions, FLOAT32)
        server.assert_idle()

    def test_an_update_in_a_retracting_pause(self, server, trainer):
        """A prompt's chunks are in both micro-batches. The answer is not from a mix of KV."""
        old, rng = Reference(server.model), random.Random(0)
        newer = trainer.save(trainer.tensors(2))
        with slowed(server), ThreadPoolExecutor() as pool:
            running = Running(server, random_prompt(rng, 9), 12)
            long = pool.submit(server.generate, random_prompt(rng, 250), 2, -1)
            time.sleep(0.2)
            assert server.post("/pause_generation", {"mode": "retract"}).ok
            assert_accepted(trainer.from_path(newer))
            assert server.post("/continue_generation", {}).ok
            assert len(running.result().output) == 12
        gaps = [gap(each, [long.result()]) for each in (old, Reference(newer))]
        assert min(gaps).within(FLOAT32), gaps
        server.assert_idle()

    def test_update_group_is_refused(self, server):
        body = {"master_address": "127.0.0.1", "master_port": free_port(), "backend": "gloo"}
        response = server.post(
            "/init_weights_update_group", body | {"rank_offset": 1, "world_size": 3}
        )
        assert_rejected(response, "--pp-size")


def test_only_the_first_stage_holds_the_tables(tmp_path):
    streams, differences, _ = parallel.PP
    folder = write_checkpoint(tmp_path / "model", streams, **differences)
    held = []
    with loading.single_rank(folder, tmp_path):
        for rank in range(2):
            stage = SimpleNamespace(
                rank_in_group=rank, world_size=2, is_first_rank=rank == 0, is_last_rank=rank == 1
            )
            with mock.patch("sglang.srt.models.qwen3_scale_seq.get_pp_group", return_value=stage):
                model, _ = loading.load(folder)
            held.append([name for name in model.state_dict() if ".layers." not in name])
    assert held == [["model.embed_tokens.tables"], ["model.norm.weight", "lm_head.weight"]]


class TestDataParallel:
    layout = parallel.DP

    def test_both_replicas_answer(self, server):
        parallel.check_both_replicas(server, Reference(server.model), FLOAT32)

    def test_update_reaches_both_replicas(self, server, trainer):
        folder = trainer.save(trainer.tensors(1))
        assert_accepted(trainer.from_path(folder))
        parallel.check_both_replicas(server, Reference(folder), FLOAT32)

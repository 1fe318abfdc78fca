"""An RL trainer's recipe: the memory saver, a draft and replicas, with partial rollouts."""

import pytest

from support import adapters, drafts, parallel, speculation
from support.adapters import Adapter
from support.colocated import SAVER, Colocated, buckets
from support.parity import FLOAT32, assert_matches
from support.partial_rollouts import assert_old_then_new, paused_in_mid_flight
from support.reference import Reference
from support.server import ADMIN, Server
from support.trainer import PROMPT, assert_accepted

ROOM = "--enable-lora --max-lora-rank 8 --lora-target-modules all"
WITH_EAGLE = pytest.param("EAGLE3", marks=pytest.mark.short)


class Drafting(Colocated):
    def tensors(self, seed):
        return drafts.make_tensors(self.config, seed)

    def reference(self, tensors):
        return Reference(self.save(tensors))


def start(folder, algorithm, flags="", env=None):
    model = drafts.write_target(folder / "model", 2, num_hidden_layers=4)
    flags = f"{SAVER} --chunked-prefill-size 32 {flags}"
    flags += f" {drafts.prepare(algorithm, folder / 'draft')}" if algorithm else ""
    with Server(model, folder, flags, env=ADMIN | speculation.ALWAYS | (env or {})) as server:
        yield Drafting(server, folder, FLOAT32)


@pytest.fixture(
    scope="module",
    params=[None, WITH_EAGLE, "STANDALONE"],
    ids=str,
)
def trainer(request, tmp_path_factory):
    yield from start(tmp_path_factory.mktemp("recipe"), request.param)


@pytest.fixture(scope="module")
def replicas(tmp_path_factory):
    folder, ranks = tmp_path_factory.mktemp("replicas"), parallel.cpu_ranks(1, num_ranks=2)
    yield from start(folder, "EAGLE3", f"--dp-size 2 {ROOM}", ranks)


def update(trainer, tensors):
    assert_accepted(trainer.from_tensors(tensors))


def flush_and_update_in_buckets(trainer, tensors):
    trainer.call("/flush_cache")
    for bucket in buckets(tensors):
        assert_accepted(trainer.from_bucket(bucket, flush_cache=False))


def release_and_update(trainer, tensors):
    """As slime does, it continues before the pool is back."""
    trainer.release()
    trainer.resume("weights")
    assert_accepted(trainer.from_group(tensors))
    trainer.call("/continue_generation")
    trainer.resume("kv_cache", "cuda_graph")


def check_partial_rollouts(trainer, step):
    old, new = trainer.start_from(1), trainer.tensors(2)
    running = paused_in_mid_flight(trainer)
    try:
        step(trainer, new)
    finally:
        trainer.call("/continue_generation")
    for each in running:
        assert_old_then_new(each.result(), *map(trainer.reference, (old, new)), FLOAT32)
    trainer.server.assert_idle()


@pytest.mark.parametrize("step", [update, flush_and_update_in_buckets, release_and_update])
def test_retracted_requests_go_on_without_the_old_kv(trainer, step):
    check_partial_rollouts(trainer, step)


def test_retracted_requests_do_not_go_on_from_half_an_update(trainer):
    old, new = trainer.start_from(1), trainer.tensors(2)
    running = paused_in_mid_flight(trainer)
    first, second, *_ = buckets(new)
    with trainer.session():
        assert_accepted(trainer.from_tensors(first))
        assert not trainer.from_tensors({name: each / 0 for name, each in second.items()}).ok
    trainer.call("/continue_generation")
    for completion in (each.result() for each in running):
        assert completion.meta["finish_reason"]["type"] == "abort"
        assert_matches(trainer.reference(old), [completion], FLOAT32)


@pytest.mark.parametrize("trainer", [WITH_EAGLE, "STANDALONE"], indirect=True)
def test_a_draft_survives_a_release(trainer):
    trainer.verl_step(new := trainer.tensors(2))
    assert speculation.share_as_the_reference_drafts(trainer.server, trainer.reference(new)) == 1


class TestReplicas:
    @pytest.mark.parametrize("route", ["from_disk", "from_tensors", "from_bucket", "from_group"])
    def test_an_update_reaches_both(self, replicas, route):
        replicas.start_from(1)
        replicas.release()
        replicas.resume()
        assert_accepted(getattr(replicas, route)(new := replicas.tensors(2)))
        parallel.check_both_replicas(replicas.server, replicas.reference(new), FLOAT32)

    @pytest.mark.short
    def test_partial_rollouts(self, replicas):
        check_partial_rollouts(replicas, release_and_update)

    @pytest.mark.short
    def test_an_adapter_reaches_both(self, replicas, tmp_path):
        server, base, adapter = replicas.server, replicas.start_from(1), Adapter(4)
        assert adapters.load(server, "a", adapter.write(server.model, tmp_path)).ok
        both = [server.generate(PROMPT, 9, lora_path="a", routed_dp_rank=rank) for rank in (0, 1)]
        assert_matches(adapter.merge(replicas.reference(base)), both, FLOAT32)
        assert adapters.unload(server, "a").ok

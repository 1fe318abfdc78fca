"""`sglang.Engine` in this process: generation, hidden states and weight updates."""

import contextlib
import pickle
import random

import pytest
from fastapi import HTTPException

from support.adapters import Adapter
from support.checkpoints import make_config, make_tensors, write_checkpoint
from support.colocated import buckets, wrapped
from support.parallel import cpu_ranks
from support.parity import FLOAT32, assert_close, assert_matches, random_prompt
from support.reference import Reference
from support.server import CPU_ENGINE, LOOPBACK, Completion, generate_body, unused_models
from support.trainer import flatten

STREAMS, CHUNK = 4, 32


@contextlib.contextmanager
def start(folder, **options):
    import sglang

    model = write_checkpoint(folder / "model", STREAMS)
    environment = LOOPBACK | CPU_ENGINE
    environment["SGLANG_DISABLED_MODEL_ARCHS"] = unused_models()
    if "dp_size" not in options:
        environment["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{folder}/rendezvous"
    with pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, value)
        engine = sglang.Engine(
            model_path=str(model),
            device="cpu",
            max_total_tokens=1024,
            chunked_prefill_size=CHUNK,
            sleep_on_idle=True,
            **options,
        )
    try:
        yield engine, Reference(model)
    finally:
        engine.shutdown()


def prompts_of(*sizes):
    return [random_prompt(random.Random(size), size) for size in sizes]


def send(engine, tensors, **options):
    in_session = hasattr(engine, "begin_weight_update")
    if in_session:
        engine.begin_weight_update()
    success, message = engine.update_weights_from_tensor(tensors, **options)
    if in_session:
        engine.end_weight_update()
    assert success, message


class TestGeneration:
    @pytest.fixture(scope="class")
    @classmethod
    def started(cls, tmp_path_factory):
        options = {"enable_return_hidden_states": True, "enable_memory_saver": True}
        with start(tmp_path_factory.mktemp("engine"), **options) as started:
            yield started

    def test_matches_the_reference(self, started):
        engine, reference = started
        prompts = prompts_of(3, 20, 2 * CHUNK + 5)
        answers = engine.generate(**generate_body(prompts, 6))
        completions = [Completion.parse(*pair) for pair in zip(prompts, answers, strict=True)]
        assert_matches(reference, completions, FLOAT32)

    def test_one_hidden_state_a_token(self, started):
        """The prompt's states come as one block, then one state for each token that is fed back."""
        engine, reference = started
        prompts = prompts_of(1, 9, 14)
        answers = engine.generate(**generate_body(prompts, 5, return_hidden_states=True))
        for prompt, answer in zip(prompts, answers, strict=True):
            block, *steps = answer["meta_info"]["hidden_states"]
            ids = Completion.parse(prompt, answer).ids
            assert_close([*block, *steps], reference.states(ids[:-1]))

    def test_update_from_shared_tensors(self, started, tmp_path):
        engine, old = started
        prompt = random_prompt(random.Random(0), 20)
        for seed, reference in [
            (1, Reference(write_checkpoint(tmp_path, STREAMS, seed=1))),
            (0, old),
        ]:
            send(engine, list(make_tensors(make_config(STREAMS), seed).items()))
            answer = engine.generate(**generate_body(prompt, 4))
            assert_matches(reference, [Completion.parse(prompt, answer)], FLOAT32)

    def test_the_steps_of_verl_and_slime(self, started, tmp_path):
        engine, old = started
        (prompt,) = prompts_of(20)

        def assert_answers(reference):
            answer = engine.generate(**generate_body(prompt, 4))
            assert_matches(reference, [Completion.parse(prompt, answer)], FLOAT32)

        engine.release_memory_occupation(["kv_cache", "weights"])
        engine.resume_memory_occupation(["weights"])
        for bucket in buckets(make_tensors(make_config(STREAMS), 1)):
            send(engine, wrapped(bucket))
        with pytest.raises(HTTPException, match="kv_cache is released"):
            assert_answers(old)
        engine.flush_cache()
        engine.resume_memory_occupation(["kv_cache"])
        assert_answers(Reference(write_checkpoint(tmp_path, STREAMS, seed=1)))

        engine.flush_cache()
        engine.release_memory_occupation()
        engine.resume_memory_occupation(["weights"])
        for bucket in map(flatten, buckets(make_tensors(make_config(STREAMS), 0))):
            payload = {"flattened_tensor": bucket.flattened_tensor, "metadata": bucket.metadata}
            send(engine, [pickle.dumps(payload)], load_format="flattened_bucket", flush_cache=False)
        engine.resume_memory_occupation(["kv_cache", "cuda_graph"])
        assert_answers(old)


@pytest.mark.slow
def test_adapters(tmp_path, monkeypatch):
    """The adapter is a repository in the Hub's cache."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    adapter, repository, commit = Adapter(4), tmp_path / "models--someone--adapter", "0" * 40
    adapter.write(write_checkpoint(tmp_path / "model", STREAMS), repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    with start(tmp_path, lora_paths={"first": "someone/adapter"}) as (engine, reference):
        merged, (prompt,) = adapter.merge(reference), prompts_of(20)
        tensors = adapter.tensors(tmp_path / "model")
        assert engine.load_lora_adapter_from_tensors("sent", tensors, adapter.settings).success
        whole = engine.generate(**generate_body(prompt, 4, lora_path="sent"))
        stream = engine.generate(**generate_body(prompt, 4, lora_path="first", stream=True))
        last = next(part for part in stream if part["meta_info"]["finish_reason"])
        assert_matches(merged, [Completion.parse(prompt, each) for each in (whole, last)], FLOAT32)
        assert all(engine.unload_lora_adapter(name).success for name in ("first", "sent"))


@pytest.mark.slow
def test_an_update_reaches_every_replica(tmp_path, monkeypatch):
    for name, value in cpu_ranks(1, num_ranks=2).items():
        monkeypatch.setenv(name, value)
    with start(tmp_path, dp_size=2) as (engine, _):
        send(engine, list(make_tensors(make_config(STREAMS), seed=1).items()))
        new, [prompt] = (
            Reference(write_checkpoint(tmp_path / "new", STREAMS, seed=1)),
            prompts_of(9),
        )
        for rank in (0, 1):
            answer = engine.generate(**generate_body(prompt, 4), routed_dp_rank=rank)
            assert_matches(new, [Completion.parse(prompt, answer)], FLOAT32)

"""A server that shares its memory with a trainer answers from whole weights, or not at all."""

import pytest

from support.checkpoints import table_name, write_checkpoint
from support.colocated import BACKUP, SAVER, Colocated, buckets
from support.in_flight import Running, slowed
from support.launching import H100_MB, resolve
from support.parity import FLOAT32, assert_matches
from support.reference import Reference
from support.server import ADMIN, Server, generate_body
from support.trainer import PROMPT, assert_accepted, assert_rejected

STREAMS, POOL = 3, 8192
EXTRA_TABLES = [table_name(stream) for stream in range(1, STREAMS)]
NORM = "model.norm.weight"


def start(folder, flags, **config):
    model = write_checkpoint(folder / "model", STREAMS, **config)
    with Server(model, folder, flags, env=ADMIN) as server:
        yield Colocated(server, folder, FLOAT32)


@pytest.fixture(scope="module")
def trainer(tmp_path_factory):
    yield from start(tmp_path_factory.mktemp("saver"), f"{SAVER} --max-total-tokens {POOL}")


@pytest.fixture(scope="module")
def backed_up(tmp_path_factory):
    flags = f"{BACKUP} --load-format dummy"
    yield from start(tmp_path_factory.mktemp("backup"), flags, tie_word_embeddings=True)


def without(tensors, names):
    return {name: tensor for name, tensor in tensors.items() if name not in names}


def test_the_steps_of_verl_and_slime(trainer):
    old = trainer.start_from(1)
    trainer.checked_slime_start(old)
    assert trainer.assert_serves(old) == 0
    trainer.verl_step(trainer.tensors(2))
    assert trainer.assert_serves(trainer.tensors(2), instead_of=old) == 0
    trainer.slime_step(trainer.tensors(3), "from_group")
    assert trainer.assert_serves(trainer.tensors(3)) == 0


def test_no_answer_until_every_tensor_is_back(trainer):
    trainer.start_from(1)
    new, server = trainer.tensors(2), trainer.server
    trainer.release()
    trainer.assert_refuses("cuda_graph, kv_cache, weights is released")
    streamed = server.post("/generate", generate_body(PROMPT, 2, stream=True))
    chat = {"model": "any", "messages": [{"role": "user", "content": "Hello"}]}
    assert "is released" in streamed.text
    assert "is released" in server.post("/v1/chat/completions", chat).text
    assert server.get("/health_generate").ok  # or a router would drop the server
    for send in (trainer.from_tensors, trainer.from_disk, trainer.from_group):
        response = send(new)
        assert (response.status_code, "weights are released" in response.text) == (400, True)
    assert "weights are released" in trainer.check("checksum").text
    assert server.post("/get_weights_by_name", {"name": NORM}).status_code == 400

    trainer.resume()
    assert server.post("/get_weights_by_name", {"name": NORM}).status_code == 400
    for bucket in buckets(without(new, [NORM])):
        trainer.assert_refuses("not whole after a release")
        assert_accepted(trainer.from_bucket(bucket))
    trainer.assert_refuses(f"send {NORM}.")
    assert "has changed no weight" in trainer.from_tensors({NORM: new[NORM][1:].clone()}).text
    assert_accepted(trainer.from_tensors({NORM: new[NORM]}))
    trainer.assert_answers(new)


def test_a_release_frees_the_pool(trainer):
    trainer.start_from(1)
    trainer.server.generate(PROMPT, 1)
    before = trainer.resident_bytes()
    trainer.release("kv_cache")
    freed = before - trainer.resident_bytes()
    trainer.assert_refuses("kv_cache is released")
    trainer.resume("kv_cache")
    assert trainer.assert_serves(trainer.tensors(1)) == 0
    assert freed > 0.95 * POOL * STREAMS * 2 * 2 * 2 * 128 * 4  # K and V, layers, heads, floats


def test_repeated_and_mistaken_calls(trainer):
    old = trainer.start_from(1)
    trainer.resume()
    trainer.assert_answers(old)
    for route in ("/release_memory_occupation", "/resume_memory_occupation"):
        response = trainer.server.post(route, {"tags": ["weights", "kv"]})
        assert (response.status_code, "'kv' is no tag" in response.text) == (400, True)
    trainer.release("weights", "weights")
    trainer.release()
    trainer.release()
    trainer.resume("weights")
    trainer.resume()
    assert_accepted(trainer.from_disk(old))
    trainer.assert_answers(old)


def test_a_release_waits_for_running_requests_and_spares_paused_ones(trainer):
    old, server = trainer.start_from(1), trainer.server
    with slowed(server):
        running = Running(server, PROMPT[:9], 25)
        trainer.call("/pause_generation", mode="in_place")
        refusals = [server.post("/release_memory_occupation", {}), trainer.check("reset_tensors")]
        trainer.call("/continue_generation")
        trainer.release()
    trainer.resume()
    assert all("pause with mode retract" in response.text for response in refusals)
    completion = running.result()
    assert len(completion.output) == 25
    assert_matches(Reference(trainer.save(old)), [completion], FLOAT32)


def test_the_checker_names_a_changed_table(trainer):
    old, name = trainer.start_from(1), EXTRA_TABLES[-1]
    assert_accepted(trainer.check("snapshot"))
    before = trainer.check("checksum").json()
    changed = old[name].clone()
    changed[-1, -1] += 1
    assert_accepted(trainer.from_tensors({name: changed}))
    assert trainer.check("compare").json()["message"].endswith(f"the snapshot: {name}.")
    after = trainer.check("checksum").json()
    assert after["per_engine_checksum"] != before["per_engine_checksum"]
    first, second = (reply["ranks"][0]["checksums"] for reply in (before, after))
    assert [key for key in first if first[key] != second[key]] == [name]
    assert "'sum' is no action" in trainer.check("sum").text


def test_tables_that_a_release_dropped_are_asked_for(trainer):
    trainer.verl_step(without(trainer.start_from(1), EXTRA_TABLES))
    trainer.assert_refuses(f"send {', '.join(EXTRA_TABLES)}.")


def test_another_n_is_refused_with_both_values(trainer):
    old = trainer.start_from(1)
    other = write_checkpoint(trainer.folder / "other", STREAMS + 2)
    response = trainer.from_path(other)
    assert_rejected(response, "n=5")
    assert "n=3" in response.text
    trainer.assert_answers(old)


def test_dummy_tables_are_not_served_with_a_trainers_body(backed_up):
    assert "send the action snapshot" in backed_up.check("compare").text
    backed_up.server.generate(PROMPT, 1)
    new = backed_up.tensors(1)
    backed_up.verl_step(without(new, EXTRA_TABLES))
    backed_up.assert_refuses("--load-format dummy", *EXTRA_TABLES)
    backed_up.verl_step(new)
    backed_up.assert_answers(new)


def test_a_backup_needs_no_update(backed_up):
    """verl's colocated mode."""
    old = backed_up.tensors(1)
    assert_accepted(backed_up.from_disk(old, load_format="auto"))
    backed_up.server.generate(PROMPT, 1)
    backed_up.release("kv_cache", "weights")
    backed_up.assert_refuses("is released")
    backed_up.resume("kv_cache", "weights")
    assert backed_up.assert_serves(old) == 0
    backed_up.checked_slime_start(old)
    backed_up.assert_answers(old)


def test_launch_flags(tmp_path):
    model = write_checkpoint(tmp_path, 4)
    with pytest.raises(SystemExit, match=f"{SAVER} is not supported with"):
        resolve(model, f"{SAVER} --pp-size 2", gpu_mb=H100_MB)
    of_verl = f"{BACKUP} --attention-backend fa3 --mm-attention-backend fa3 --load-format dummy"
    assert resolve(model, of_verl, gpu_mb=H100_MB).cuda_graph_config.prefill.backend == "breakable"
    of_slime = f"{SAVER} --enable-draft-weights-cpu-backup --enable-metrics --trust-remote-code"
    env = {"SGLANG_MEMORY_SAVER_CUDA_GRAPH": "true"}
    graphs = resolve(model, of_slime, gpu_mb=H100_MB, env=env).cuda_graph_config
    assert graphs.prefill.backend == "disabled"

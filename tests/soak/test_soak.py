"""A short soak, and proof that the soak can fail. `make soak` runs a long one."""

import contextlib
import json
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from support import sessions, soak
from support.checkpoints import write_checkpoint
from support.parity import BFLOAT16, FLOAT32, assert_matches, random_prompt
from support.reference import Reference, SwappedStreams
from support.server import Server, generate_body
from support.soak.answers import Answer
from support.soak.exchange import Exchange
from support.soak.judge import Judge
from support.soak.plans import draw_plan
from support.soak.report import Report
from support.soak.turns import Turn


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("soak")
    model = write_checkpoint(folder / "model", 4)
    flags = f"{soak.FLAGS['cpu']} --enable-mixed-chunk --schedule-policy dfs-weight"
    with Server(model, folder, flags, env=soak.ENV) as server:
        yield server


def test_dfs_weight_keeps_a_streaming_turn_in_the_queue(server):
    session = sessions.open_session(server, streaming=True)
    first = sessions.turn(server, [], list(range(20)), id=session)
    second = sessions.turn(server, first.ids, [4, 5], id=session)
    sessions.close_session(server, session)
    assert_matches(Reference(server.model), [first, second], FLOAT32)


def test_short_soak(server):
    soak.short_soak(server, num_requests=200, seed=1)


@pytest.mark.slow
def test_short_soak_with_adapters(server, tmp_path):
    flags = f"{soak.FLAGS['cpu']} {soak.ROOM} --max-loras-per-batch 3 --max-loaded-loras 3"
    with Server(server.model, tmp_path, flags, env=soak.ENV) as adapted:
        soak.short_soak(adapted, num_requests=200, seed=1)


def test_a_failure_names_wrong_answers_missing_events_and_the_seed(server):
    with pytest.raises(AssertionError) as failure:
        soak.short_soak(server, num_requests=1, seed=7, reference_class=SwappedStreams)
    for part in ("answers differ from the reference", "never happened: retractions", "--seed 7"):
        assert part in str(failure.value)


@contextlib.contextmanager
def slow_steps(server):
    """What is sent during a step reaches the scheduler together, after it."""
    assert server.post("/slow_down", {"forward_sleep_time": 2}).ok
    with ThreadPoolExecutor(2) as pool:
        yield pool
        assert server.post("/slow_down", {"forward_sleep_time": None}).ok


def send_and_abort(server, pool, body):
    reply = pool.submit(server.post, "/generate", body)
    time.sleep(0.7)
    assert server.post("/abort_request", {"rid": body["rid"]}).ok
    return reply


def assert_aborted_without_output(response):
    assert response.ok, response.text
    assert response.json()["meta_info"]["finish_reason"]["type"] == "abort"
    assert (response.json()["text"], response.json()["output_ids"]) == ("", [])


def test_a_request_that_waits_for_its_grammar_is_aborted_plainly(server):
    body = generate_body([1, 2], 4, rid="waits")
    body["sampling_params"]["regex"] = "never seen before"
    with slow_steps(server) as pool:
        pool.submit(server.generate, [3], 1)
        time.sleep(0.5)
        reply = send_and_abort(server, pool, body)
    assert_aborted_without_output(reply.result())


def test_a_zero_token_request_that_is_aborted_in_its_prefill_has_no_token(server):
    with slow_steps(server) as pool:
        reply = send_and_abort(server, pool, generate_body([1, 2], 0, rid="scores"))
    assert_aborted_without_output(reply.result())


def test_the_watchdog_ends_a_hang_and_names_what_was_in_flight(server):
    """This is the server's last test."""
    assert server.post("/slow_down", {"forward_sleep_time": 3600}).ok
    with pytest.raises(AssertionError, match=r"(?s)the server hangs.*in flight.*/generate"):
        soak.short_soak(server, num_requests=1, seed=1, stall=3)
    assert server.process.poll() is not None


@pytest.mark.parametrize(
    ("reference_class", "loaded", "is_right"),
    [(Reference, {0}, True), (Reference, {0, 1}, True), (Reference, {1}, False)]
    + [(SwappedStreams, {0, 1}, False)],
)
def test_the_gpu_limits_pass_rounded_states_of_the_loaded_weights_alone(
    tmp_path, reference_class, loaded, is_right
):
    folders = [write_checkpoint(tmp_path / str(seed), 4, seed=seed) for seed in (0, 1)]
    prompt, served = random_prompt(random.Random(0), 40), reference_class(folders[0])
    with torch.autocast("cpu", torch.bfloat16):
        states = served.states(prompt).bfloat16().float()
    answer = Answer(Turn(prompt, 0), Exchange("/generate", {}), prompt, [], "length", states=states)
    report = Report()
    judge = Judge(dict(enumerate(map(Reference, folders))), BFLOAT16, report)
    judge.weigh(answer, loaded)
    judge.weigh_means()
    assert bool(report.faults) != is_right


@pytest.mark.parametrize("seed", range(20))
def test_three_gpu_rounds_reach_every_backend_and_keep_the_given_flags(seed):
    given = ["--page-size", "64", "--disable-radix-cache"]
    drawn = [draw_plan(seed, number, "cuda", 2, given).flags.split() for number in (1, 2, 3)]
    backends = {flags[flags.index("--attention-backend") + 1] for flags in drawn}
    assert backends == {"fa3", "triton", "flashinfer"}
    for flags in drawn:
        assert flags[-3:] == given and flags.count("--page-size") == 1
        assert int(flags[flags.index("--chunked-prefill-size") + 1]) % 64 == 0
        assert "--enable-hierarchical-cache" not in flags


@pytest.mark.parametrize("seed", range(20))
def test_three_rounds_of_speculation_reach_every_draft_and_no_refused_flag(seed):
    plans = [draw_plan(seed, number, "cuda", speculation=True) for number in (1, 2, 3)]
    assert {plan.draft for plan in plans} == {"NGRAM", "STANDALONE", "EAGLE3"}
    plans.append(draw_plan(seed, 1, "cuda", None, ["--speculative-algorithm", "ngram"]))
    assert plans[-1].draft == "NGRAM"
    assert not any("flashinfer" in plan.flags or "hidden-states" in plan.flags for plan in plans)


@pytest.mark.parametrize("seed", range(20))
def test_rounds_draw_windows_where_they_are_served(seed):
    assert sum(bool(draw_plan(seed, number, "cpu").config) for number in (1, 2, 3)) == 1
    usual = [draw_plan(seed, number, "cuda") for number in range(1, 10)]
    asked = [draw_plan(seed, number, "cuda", windows=True) for number in (1, 2)]
    assert {plan.config["max_window_layers"] for plan in asked} == {0, 1}
    assert not any("flashinfer" in plan.flags for plan in usual + asked if plan.config)


@pytest.mark.slow
def test_each_failed_round_keeps_its_flags_log_and_faults(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTEST_CURRENT_TEST")  # so that servers start as under `make soak`
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    options = ["--requests", "2", "--rounds", "2", "--seed", "5", "--keep", str(tmp_path)]
    result = subprocess.run(
        [sys.executable, "-m", "support.soak", *options, "--", "--cpu-offload-gb=1"],
        cwd=Path(soak.__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1
    for number in (1, 2):
        (folder,) = tmp_path.glob(f"round-{number}-*")
        (fault,) = json.loads((folder / "faults.json").read_text())["the round could not run"]
        (log,) = folder.glob("server-*.log")
        for text in (fault["summary"], log.read_text()):
            assert "Hidden Decoding: --cpu-offload-gb" in text
        command = (folder / "plan.txt").read_text().splitlines()[-1]
        assert f"--seed 5 --rounds 2 --round {number} -- --cpu-offload-gb=1" in command
        assert command in result.stderr

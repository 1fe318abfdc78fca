"""`python -m benchmarks run`, end to end against mock servers."""

import json
import shlex
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[2]
MOCK = shlex.join([sys.executable, str(Path(__file__).with_name("mock_server.py"))])
QUICK_WORKLOADS = (
    "pool,decode-1,decode-1-long,prefill-128,prefill-2048,decode-32,chat,samples,burst"
)


def command(folder, *options):
    return [sys.executable, "-m", "benchmarks", "run", "--out", str(folder / "r.json"), *options]


def bench(folder, *options):
    done = subprocess.run(command(folder, *options), cwd=ROOT, capture_output=True, text=True)
    output = folder / "r.json"
    servers = json.loads(output.read_text())["servers"] if output.exists() else []
    return done, {server["name"]: server for server in servers}


def statuses(server):
    return {name: outcome["status"] for name, outcome in server["workloads"].items()}


def journal(path, key):
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [entry for entry in map(json.loads, lines) if key in entry]


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.fixture(scope="module")
def full_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bench")
    done, servers = bench(
        folder,
        *("--server", f"ours=MARKER='a b' {MOCK} --journal {folder}/ours --incremental"),
        *("--baseline", f"{MOCK} --journal {folder}/baseline --fault exit --fault-at 1024"),
        *("--repeats", "1", "--workloads", QUICK_WORKLOADS),
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return folder, servers


def test_a_baseline_that_crashes_keeps_its_row_and_is_not_restarted_for_nothing(full_run):
    folder, servers = full_run
    assert set(statuses(servers["ours"]).values()) == {"ok"}
    assert statuses(servers["baseline"]) == statuses(servers["ours"]) | {"burst": "crashed"}
    assert servers["baseline"]["workloads"]["burst"]["error"] == "RuntimeError: out of rows"
    assert len(journal(folder / "baseline", "pid")) == 1
    assert "crashed" in (folder / "r.md").read_text()
    assert "out of rows" in (folder / "r.log").read_text()
    assert (folder / "r.png").read_bytes().startswith(b"\x89PNG")


def test_servers_get_their_flags_and_are_gone_afterwards(full_run):
    folder, _ = full_run
    (ours,), (baseline,) = journal(folder / "ours", "pid"), journal(folder / "baseline", "pid")
    common = "--mem-fraction-static 0.82 --max-running-requests 32 --context-length 131072"
    assert common in " ".join(ours["flags"]) and common in " ".join(baseline["flags"])
    assert "--trust-remote-code" in set(baseline["flags"]) - set(ours["flags"])
    assert ours["marker"] == "a b"
    assert ours["config"]["scale_seq_times"] == 7
    assert is_gone(ours["pid"]) and is_gone(baseline["pid"])


def test_the_baseline_pool_is_turned_from_rows_into_tokens(full_run):
    _, servers = full_run
    assert servers["ours"]["workloads"]["pool"]["values"] == [8000]
    assert servers["baseline"]["workloads"]["pool"]["values"] == [1000]


def test_requests_are_those_that_define_the_workloads(full_run):
    requests = journal(full_run[0] / "ours", "prompt")
    sizes = Counter((len(r["prompt"]), len(r["output"])) for r in requests if len(r["prompt"]) > 99)
    chat = {(1024 + 96 + turn * (96 + 48), 48): 8 for turn in range(5)}
    prefills = {(128, 1): 1 + 15, (2048, 1): 1 + 3}
    decodes = {(512, 128): 1 + 32, (4096, 64): 1}
    assert sizes == chat | prefills | decodes | {(2049, 128): 32, (1024, 16): 48}
    assert len({tuple(r["prompt"]) for r in requests}) == len(requests)
    assert all(r["sampling"]["ignore_eos"] and r["sampling"]["temperature"] == 0 for r in requests)
    assert len(requests[-1]["prompt"]) == 1024


@pytest.mark.parametrize("server", ["ours", "baseline"])
def test_a_chat_turn_resends_the_previous_prompt_and_its_answer(full_run, server):
    turns = [r for r in journal(full_run[0] / server, "prompt") if len(r["output"]) == 48]
    histories = [turn["prompt"] + turn["output"] for turn in turns]
    assert len({tuple(turn["prompt"][:1024]) for turn in turns}) == 1
    assert sum(turn["prompt"][:-96] in histories for turn in turns) == 8 * 4


def test_only_the_baseline_gets_samples_eight_at_a_time(full_run):
    def most_at_once(server):
        samples = [r for r in journal(full_run[0] / server, "prompt") if len(r["prompt"]) == 2049]
        assert len({tuple(sample["prompt"][:-1]) for sample in samples}) == 1
        return max(sample["running"] for sample in samples)

    assert most_at_once("baseline") == 8 < most_at_once("ours")


@pytest.mark.parametrize(
    ("fault", "status", "cause", "starts"),
    [
        ("exit", "crashed", "out of rows", 2),
        ("log-and-hang", "crashed", "out of rows", 2),
        ("hang", "timed out", "not done after 5 s", 2),
        ("refuse", "failed", "HTTP 400: prompt too long", 1),
        ("cut", "failed", "32 of 64 tokens", 1),
    ],
)
def test_the_run_goes_on_after_a_fault(tmp_path, fault, status, cause, starts):
    done, servers = bench(
        tmp_path,
        *("--server", f"ours={MOCK} --journal {tmp_path}/j --fault {fault} --fault-at 4096"),
        *("--workloads", "prefill-128,decode-1-long", "--no-render"),
        *(("--step-timeout", "5") if fault == "hang" else ()),
    )
    assert done.returncode == 1
    assert statuses(servers["ours"]) == {"decode-1-long": status, "prefill-128": "ok"}
    assert cause in servers["ours"]["workloads"]["decode-1-long"]["error"]
    assert [is_gone(start["pid"]) for start in journal(tmp_path / "j", "pid")] == [True] * starts


def test_a_stall_is_seen_by_the_streams_and_by_the_prompt(tmp_path):
    done, servers = bench(
        tmp_path,
        *("--server", f"ours={MOCK} --incremental --freeze-at 4096", "--no-render"),
        *("--workloads", "stall,stall-first-token,stall-logprobs", "--repeats", "1"),
    )
    assert done.returncode == 0, done.stdout
    pause, first_token, scored = (x["values"][0] for x in servers["ours"]["workloads"].values())
    assert min(pause, first_token, scored) >= 950


@pytest.mark.slow
def test_long_answers_go_to_a_server_that_may_run_them_all(tmp_path):
    done, servers = bench(
        tmp_path,
        *("--server", f"ours={MOCK} --journal {tmp_path}/ours --incremental", "--no-render"),
        *("--workloads", "reasoning,reasoning-128"),
    )
    assert done.returncode == 0 and statuses(servers["ours"]) == {"reasoning": "ok"}
    assert max(each["running"] for each in journal(tmp_path / "ours", "prompt")) == 32


def test_a_server_that_does_not_start_costs_only_its_own_rows(tmp_path):
    done, servers = bench(
        tmp_path,
        *("--server", f"bad={MOCK} --fault start"),
        *("--server", f"stock@1={MOCK} --journal {tmp_path}/j", "--workloads", "pool,decode-1"),
    )
    assert done.returncode == 1
    assert set(statuses(servers["bad"]).values()) == {"did not start"}
    assert servers["bad"]["workloads"]["pool"]["error"] == "ValueError: no such backend"
    assert len(servers["stock"]["workloads"]["decode-1"]["values"]) == 3
    assert journal(tmp_path / "j", "pid")[0]["config"]["architectures"] == ["Qwen3ForCausalLM"]


def test_profiles_are_summarised_and_slow_workloads_run_once(tmp_path):
    done, servers = bench(
        tmp_path,
        *("--server", f"ours={MOCK}", "--profile", "ours", "--repeat-seconds", "0"),
        *("--workloads", "pool,decode-1,prefill-128"),
    )
    assert done.returncode == 0, done.stdout
    profiles = {name: outcome["values"][0] for name, outcome in servers["ours"]["profiles"].items()}
    assert profiles["decode-1"]["kernels"] == [{"name": "gemm", "ms": 0.27, "count": 3}]
    assert profiles["prefill-128"]["kernels"] == [{"name": "gemm", "ms": 0.36, "count": 4}]
    assert len(servers["ours"]["workloads"]["decode-1"]["values"]) == 1
    assert "| `gemm` | 0.270 |" in (tmp_path / "r.md").read_text()


@pytest.mark.parametrize("kill", [signal.SIGTERM, signal.SIGKILL])
def test_a_time_limit_loses_no_result_and_leaves_no_server(tmp_path, kill):
    server = f"ours={MOCK} --journal {tmp_path}/j --fault hang --fault-at 512"
    output = tmp_path / "r.json"
    options = ("--server", server, "--workloads", "pool,decode-1")
    with subprocess.Popen(command(tmp_path, *options), cwd=ROOT) as process:
        try:
            wait_until(lambda: output.exists() and '"ok"' in output.read_text())
        finally:
            process.send_signal(kill)
    (saved,) = json.loads(output.read_text())["servers"]
    assert statuses(saved) == {"pool": "ok", "decode-1": "unfinished"}
    wait_until(lambda: is_gone(journal(tmp_path / "j", "pid")[0]["pid"]))


def test_a_running_server_is_driven_and_left_alive(tmp_path):
    from benchmarks.server import ServerProcess
    from benchmarks.shapes import QWEN3_8B
    from benchmarks.specs import parse_server
    from benchmarks.workloads import run_workload

    log = tmp_path / "server.log"
    process = ServerProcess(parse_server(f"mock={MOCK}", 2), QWEN3_8B.write(tmp_path, 2), log)
    options = ("--server", f"live={process.url}", "--workloads", "pool", "--no-render")
    try:
        wait_until(lambda: bench(tmp_path, *options)[0].returncode == 0)
        assert run_workload("pool", process.url) == 8000
    finally:
        process.kill()
    done, servers = bench(tmp_path, *options)
    assert statuses(servers["live"]) == {"pool": "did not start"}
    assert "nothing answers at" in done.stdout


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--workloads", "decode-2"], "choose from pool, decode-1"),
        (["--server", "--page-size 16"], "NAME[@STREAMS][=HOW]"),
        (["--server", "a@0"], "NAME[@STREAMS][=HOW]"),
        (["--server", "a", "--server", "a"], "rename one"),
        (["--server", "a=--flag 'open"], "Check its quotes"),
        (["--baseline", "no-such-program"], "is not a program"),
        (["--baseline", "A=1"], "needs the command"),
        (["--sweep", "theirs"], "no server is called 'theirs'"),
        (["--profile", "ours", "--workloads", "chat"], "--profile needs one of"),
        (["--shape", "7b"], "choose from 8b, 4b"),
        (["--shape", "4b", "--lora"], "--shape goes only with"),
        (["--lora", "--together"], "only one of --lora and --together"),
        (["--interfaces", ".", "--workloads", "chat"], "choose from plain/*, grammar/*"),
        (["--commands"], "needs --model"),
        (["--out", "results"], "must name a .json file"),
    ],
)
def test_bad_options_are_refused_before_anything_starts(tmp_path, options, message):
    done, _ = bench(tmp_path, *options)
    assert done.returncode == 2
    assert message in done.stderr and "Traceback" not in done.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_features_are_timed_together_and_apart(tmp_path):
    server = f"ours={MOCK} --incremental"
    done, servers = bench(tmp_path, "--together", "--server", server, "--repeats", "1")
    assert done.returncode == 0, done.stdout + done.stderr
    both, *apart = (
        servers[name]["workloads"]["step-1"]["values"][0]
        for name in ("eagle3+lora", "eagle3", "lora")
    )
    assert f"| eagle3 + lora | {both:.2f} ({both / max(apart):.2f}x, " in done.stdout
    assert {"--enable-lora", "EAGLE3"} <= set(servers["eagle3+lora"]["flags"])


def test_one_adapter_is_timed_beside_stock(tmp_path):
    notes = tmp_path / "journal"
    server = f"ours={MOCK} --journal {notes} --incremental"
    done, servers = bench(tmp_path, "--lora", "--server", server, "--repeats", "1")
    assert done.returncode == 0, done.stdout + done.stderr
    shapes = {name: (each["streams"], len(each["workloads"])) for name, each in servers.items()}
    assert shapes == {"ours-lora": (8, 4), "ours": (8, 2), "stock-lora": (1, 4), "stock": (1, 2)}
    assert journal(notes, "loaded") == [{"loaded": 1}] * 2
    assert len(journal(notes, "adapter")) == 2 * (1 + 1 + 1 + 32)  # each workload warms up
    (plain,), (adapted,) = (
        servers[name]["workloads"][workload]["values"]
        for name, workload in (("stock", "decode-32"), ("stock-lora", "decode-32-adapted"))
    )
    (row,) = (line for line in done.stdout.splitlines() if line.startswith("| decode-32 | stock"))
    assert row.endswith(f"| {adapted:.2f} ({adapted / plain:.2f}x) |")

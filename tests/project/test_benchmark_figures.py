"""The arithmetic behind the report, on made-up measurements."""

import asyncio

import pytest

from benchmarks import charts, goodput, results, tables, traces
from benchmarks.client import Reply
from benchmarks.comparison import list_entries
from benchmarks.errors import StepFailed, UsageError
from benchmarks.floors import CARDS
from benchmarks.shapes import QWEN3_8B
from benchmarks.workloads import WORKLOADS, longest_gap, mean_gap, median_gap

H100 = "NVIDIA H100 80GB HBM3"


def server(name, values, streams=8, **settings):
    workloads = {key: {"status": "ok", "error": None, "values": v} for key, v in values.items()}
    return {
        "name": name,
        "streams": streams,
        "is_baseline": name == "baseline",
        "flags": [],
        "settings": settings,
        "workloads": workloads,
        "profiles": {},
        "sweep": None,
    }


def run(*servers, card=H100, shape="8b"):
    conditions = {"started": "then", "shape": shape, "card": {"name": card}, "versions": {}}
    return conditions | {"servers": list(servers)}


def report(*runs):
    return tables.report(list_entries(list(runs)))


@pytest.mark.parametrize(
    ("name", "streams", "floor_ms"),
    [
        ("decode-1", 8, 5.27),
        ("decode-1-long", 8, 6.67),
        ("decode-32", 8, 12.3),
        ("prefill-128", 8, 18.2),
        ("prefill-2048", 8, 384),
        ("decode-32", 2, (15.1 + 32 * 576 * 1.18e-3 / 4) / 3.0),
        ("prefill-128", 1, 15.1 / 3.0),
    ],
)
def test_floors(name, streams, floor_ms):
    floor = WORKLOADS[name].floor(CARDS[H100], QWEN3_8B, streams)
    assert floor == pytest.approx(floor_ms, rel=0.003)


@pytest.mark.parametrize(
    ("shape", "streams", "ms", "share"), [("1.7b", 4, 1.90, 0.65), ("4b", 2, 3.85, 0.71)]
)
def test_another_shape_has_its_own_floor_and_not_the_baseline_of_the_8b(shape, streams, ms, share):
    ours = run(server("ours", {"decode-1": [ms]}, streams), shape=shape)
    baseline = run(server("baseline", {"decode-1": [7.0]}, streams))
    entry = list_entries([ours])[0]
    assert entry.share_of_floor(WORKLOADS["decode-1"]) == pytest.approx(share, abs=0.005)
    assert f"## ours, n={streams}, {shape}" in report(ours)
    assert "Speed-up" not in report(ours, baseline)


def test_gaps_count_tokens_not_chunks():
    assert mean_gap(Reply(arrivals=[(10.0, 2), (11.0, 3), (14.0, 10)])) == 0.5


def test_a_batch_is_timed_only_while_all_of_it_decodes():
    early = Reply(arrivals=[(0, 1), (5, 2), (10, 3), (15, 4), (20, 5), (22, 6), (24, 7)])
    late = Reply(arrivals=[(20, 1), (24, 3), (25, 4), (26, 5), (27, 6), (28, 7), (29, 8)])
    assert median_gap([early, late]) == 2
    with pytest.raises(StepFailed, match="never decoded at the same time"):
        median_gap([early, Reply(arrivals=[(30, 1), (31, 2)])])


def test_a_stall_is_the_longest_pause_once_the_prompt_is_sent():
    replies = [
        Reply(arrivals=[(0, 1), (9, 2), (10, 3), (14, 4)]),
        Reply(arrivals=[(8, 1), (13, 2)]),
    ]
    assert longest_gap(replies, since=9.5) == 5


@pytest.mark.parametrize(
    ("first_token", "slow_gaps", "expected"), [(1.9, 1, True), (1.9, 4, False), (2.1, 0, False)]
)
def test_goodput_judges_the_99th_percentiles(first_token, slow_gaps, expected):
    times = [first_token + 0.01 * i + 0.2 * min(i, slow_gaps) for i in range(300)]
    reply = Reply(arrivals=[(time, i + 1) for i, time in enumerate(times)])
    assert goodput.is_in_time([reply]) == expected


@pytest.mark.parametrize("limit", [0.1, 0.4, 3.0, 15.0])
def test_goodput_is_the_highest_rate_that_passed(limit):
    async def passes(rate):
        return rate <= limit

    found = asyncio.run(goodput.highest_rate(passes))
    assert limit / 1.07 < found <= limit if limit > goodput.RATES[0] else found == 0


def test_every_server_gets_the_same_mixed_arrivals():
    arrivals = goodput.draw_arrivals(rate=3, seconds=12)
    times, prompts, outputs = zip(*arrivals, strict=True)
    assert arrivals == goodput.draw_arrivals(rate=3, seconds=12)
    assert len(times) == 36 and times[0] == 0 and 10 < times[-1] < 12
    assert (min(prompts), max(prompts), min(outputs), max(outputs)) == (64, 2048, 32, 256)


def test_speed_ups_are_judged_against_their_targets():
    ours = server("ours", {"decode-1": [6.0, 6.5, 5.9], "pool": [30_000]})
    text = report(run(ours, server("baseline", {"decode-1": [7.5], "pool": [20_000]})))
    assert "| 6.00 | 5.90 to 6.50 | 3 | 88% | 7.50 | 1.25× | 1.196×, met |" in text
    assert "| 20,000 | 1.50× | 1.872×, missed |" in text
    assert "another run" not in text


@pytest.mark.parametrize(("loss", "verdict"), [(0.019, "met"), (0.021, "missed")])
def test_a_speed_up_may_lose_two_percent(loss, verdict):
    ours = server("ours", {"prefill-128": [30 / (1 - loss)]})
    text = report(run(ours, server("baseline", {"prefill-128": [30 * 1.16]})))
    assert f"×, {verdict} |" in text


def test_fp8_has_no_floor_and_targets_of_its_own():
    fp8 = server("fp8", {"decode-1": [5.0]}, kv_cache_dtype="fp8_e4m3")
    text = report(run(fp8, server("baseline", {"decode-1": [7.5]})))
    assert "| 5.00 |  | 1 |  | 7.50 | 1.50× | 1.833×, missed |" in text


def test_a_baseline_must_match_in_streams_and_card():
    ours, theirs = server("ours", {"chat": [4.0]}), {"chat": [16.0]}
    assert "from another run" in report(run(ours), run(server("baseline", theirs)))
    assert "Speed-up" not in report(run(ours, server("baseline", theirs, streams=4)))
    assert "Speed-up" not in report(run(ours), run(server("baseline", theirs), card="other"))


def test_a_profile_counts_overlap_once_and_leaves_out_pauses():
    spans = [("a", 0, 1000), ("b", 500, 1000), ("a", 2000, 1000), ("a", 900_000, 1000)]
    events = [{"cat": "kernel", "name": name, "ts": ts, "dur": dur} for name, ts, dur in spans]
    events.append({"cat": "cuda_runtime", "name": "launch", "ts": 0, "dur": 9000})
    assert traces.summarise(events, steps=2) == {
        "steps": 2,
        "busy_ms": 1.75,
        "idle_ms": 0.25,
        "kernels": [{"name": "a", "ms": 1.5, "count": 1.5}, {"name": "b", "ms": 0.5, "count": 0.5}],
        "gaps": [{"name": "b → a", "ms": 0.25, "count": 0.5}],
    }
    with pytest.raises(StepFailed, match="no GPU activity"):
        traces.summarise(events[-1:], steps=1)


def test_the_sweep_chart_is_drawn_only_from_a_sweep(tmp_path):
    ours, chart = server("ours", {}), tmp_path / "sweep.png"
    assert not charts.draw_sweeps(list_entries([run(ours)]), chart)
    point = {"output_tokens_per_second": 120, "median_latency_ms": 900, "p99_latency_ms": 950}
    ours["sweep"] = {"status": "ok", "error": None, "values": [point | {"concurrency": 1}]}
    assert charts.draw_sweeps(list_entries([run(ours)]), chart) and chart.exists()
    assert "| 1 | 120 | 900 | 950 |" in report(run(ours))


@pytest.mark.parametrize("content", ["", "[]", '{"format": 0}'])
def test_other_files_are_not_rendered(tmp_path, content):
    (tmp_path / "r.json").write_text(content)
    with pytest.raises(UsageError, match="Give a JSON file"):
        results.load(tmp_path / "r.json")


def test_the_8b_shape_loads_through_its_auto_map(tmp_path):
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(QWEN3_8B.write(tmp_path, 4), trust_remote_code=True)
    assert (config.model_type, config.scale_seq_times) == ("qwen3_scale_seq", 3)
    assert config.max_position_embeddings == 131_072

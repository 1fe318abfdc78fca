"""Throughput against latency, measured by sglang's `bench_serving` at rising concurrency.

A server without a tokenizer sends no text, and `bench_serving` times tokens only by their text.
So the latency is that of a whole request.
"""

import asyncio
import json
import os
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import TypedDict

from benchmarks.client import Client
from benchmarks.errors import StepFailed
from benchmarks.server import LOOPBACK_ENV

CONCURRENCIES = (1, 2, 4, 8, 16, 32)
PROMPT_TOKENS = 512
NEW_TOKENS = 128

# Every point runs in one process, since importing sglang takes longer than most points do.
_DRIVER = """
import json, runpy, sys
for arguments in json.loads(sys.argv[1]):
    sys.argv[1:] = arguments
    runpy.run_module("sglang.benchmark.serving", run_name="__main__")
"""


class Point(TypedDict):
    concurrency: int
    requests: int
    output_tokens_per_second: float
    median_latency_ms: float
    p99_latency_ms: float


async def sweep(client: Client, log: Path, points: list[Point]) -> None:
    """Append to `points` those that were measured, even if a later one fails."""
    await client.flush_cache()
    with tempfile.TemporaryDirectory(prefix="sweep-") as name, log.open("ab") as output:
        folder = Path(name)
        _write_tokenizer(folder, client.vocab_size)
        report = folder / "points.jsonl"
        report.touch()
        runs = [_arguments(client.url, folder, report, count) for count in CONCURRENCIES]
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-c", _DRIVER, json.dumps(runs)),
            env=os.environ | LOOPBACK_ENV | {"HF_HUB_OFFLINE": "1"},
            stdout=output,
            stderr=output,
        )
        try:
            await process.wait()
        finally:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()
            points += _complete_points(report)
    if len(points) < len(CONCURRENCIES):
        raise StepFailed(
            f"bench_serving completed {len(points)} of {len(CONCURRENCIES)} points: see {log.name}"
        )


def _num_requests(concurrency: int) -> int:
    return max(2, concurrency)


def _arguments(url: str, tokenizer: Path, report: Path, concurrency: int) -> list[str]:
    fixed = (
        "--backend sglang --dataset-name random-ids --tokenize-prompt --random-range-ratio 1 "
        f"--random-input-len {PROMPT_TOKENS} --random-output-len {NEW_TOKENS} "
        f"--max-concurrency {concurrency} --num-prompts {_num_requests(concurrency)} "
        f"--seed {concurrency} --warmup-requests 0 --ready-check-timeout-sec 0 "
        # In a stream, bench_serving takes an error message for a success.
        "--disable-stream --disable-tqdm"
    )
    places = ["--base-url", url, "--model", str(tokenizer), "--tokenizer", str(tokenizer)]
    return [*fixed.split(), *places, "--output-file", str(report)]


def _complete_points(report: Path) -> list[Point]:
    return [
        Point(
            concurrency=result["max_concurrency"],
            requests=result["completed"],
            output_tokens_per_second=result["output_throughput"],
            median_latency_ms=result["median_e2e_latency_ms"],
            p99_latency_ms=result["p99_e2e_latency_ms"],
        )
        for result in map(json.loads, report.read_bytes().splitlines())
        if result["completed"] == _num_requests(result["max_concurrency"])
    ]


def _write_tokenizer(folder: Path, vocab_size: int) -> None:
    """`bench_serving` insists on a tokenizer, and draws its random ids below that one's size."""
    vocab = {str(token): token for token in range(vocab_size)}
    model = {"type": "WordLevel", "vocab": vocab, "unk_token": "0"}
    tokenizer = {"version": "1.0", "added_tokens": [], "model": model}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    config = {"tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))

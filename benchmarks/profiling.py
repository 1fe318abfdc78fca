"""Records GPU activity through the server's own profiler. The server must share our disk."""

import asyncio
import tempfile
from pathlib import Path

from benchmarks import traces
from benchmarks.client import Client, Reply, together
from benchmarks.errors import StepFailed
from benchmarks.workloads import (
    Decode,
    Prefill,
    Samples,
    Workload,
    decode_together,
    wait_for_tokens,
)

PROFILED = (
    "decode-1",
    "prefill-128",
    "prefill-2048",
    "decode-4",
    "decode-8",
    "decode-32",
    "samples",
    "step-1",
)

_DECODE_STEPS = 20
_TOKENS_BEFORE_PROFILE = 4


async def profile(workload: Workload, client: Client) -> traces.Profile:
    """A step is one prompt of a prefill workload, or one decode step of the whole batch."""
    if (await client.server_info()).get("device") == "cpu":  # The request would crash it.
        raise StepFailed("only GPU activity is profiled, and this server runs on the CPU")
    await workload.warm_up(client)
    with tempfile.TemporaryDirectory(prefix="trace-") as folder:
        options = {"output_dir": folder, "activities": ["GPU"], "with_stack": False}
        if isinstance(workload, Prefill):
            steps = await _record_prefill(workload, client, options)
        elif isinstance(workload, Decode | Samples):
            steps = await _record_decode(workload, client, options)
        else:
            raise ValueError(f"{workload.name} has no steady step to profile")
        trace = min(Path(folder).rglob("*.trace.json.gz"), default=None)
        if trace is None:
            raise StepFailed("the server wrote no trace: it must run on this machine")
        return traces.summarise(traces.read_events(trace), steps)


async def _record_prefill(workload: Prefill, client: Client, options: dict[str, object]) -> int:
    await client.post("/start_profile", options)
    for _ in range(workload.num_prompts):
        # Asking for no token keeps the overlap scheduler's extra decode step out of the trace.
        await client.generate(client.random_ids(workload.prompt_tokens), 0)
        await asyncio.sleep(1.5 * traces.PAUSE_SECONDS)
    await client.post("/stop_profile")
    return workload.num_prompts


async def _record_decode(
    workload: Decode | Samples, client: Client, options: dict[str, object]
) -> int:
    """The server stops the profiler and writes the trace itself, before the requests end."""
    prompts = workload.prompts(client)
    replies = [Reply() for _ in prompts]

    async def start_once_all_decode() -> None:
        await wait_for_tokens(replies, _TOKENS_BEFORE_PROFILE)
        if max(len(reply.output_ids) for reply in replies) + _DECODE_STEPS >= workload.new_tokens:
            raise StepFailed("the requests did not decode together for long enough to profile")
        await client.post("/start_profile", options | {"num_steps": _DECODE_STEPS})

    batch = decode_together(client, prompts, workload.new_tokens, replies)
    await together([batch, start_once_all_decode()])
    return _DECODE_STEPS

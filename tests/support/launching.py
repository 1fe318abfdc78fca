"""Resolve a launch command in this process, as `sglang.launch_server` does before it starts."""

import contextlib
import os
import shlex
from unittest import mock

H100_MB = 80 * 1024


def parser():
    from sglang.srt.scale_seq.launch import dry_run

    return dry_run.parser()


def published_flags():
    """A release that has dropped the published spelling of the graph sizes wants `-decode`."""
    suffix = "" if "--cuda-graph-bs" in parser()._option_string_actions else "-decode"
    return (
        "--trust-remote-code --tp-size 1 --chunked-prefill-size -1 --attention-backend fa3 "
        "--mem-fraction-static 0.82 --max-running-requests 32 --context-length 131072 "
        f"--cuda-graph-max-bs{suffix} 128 --cuda-graph-bs{suffix} 1 2 4 8 16 32 64 128"
    )


def resolve(model, flags="", *, gpu_mb=None, capability=(9, 0), env=None):
    """The resolved `ServerArgs`, for the CPU or for a card with `gpu_mb` of memory."""
    from sglang.srt.scale_seq.launch import dry_run

    device = "--device cpu"
    if gpu_mb:  # this process has the CPU engine's defaults for these two
        device = "--device cuda --dtype bfloat16 --cuda-graph-backend-prefill breakable"
    card = dry_run.assuming_card(gpu_mb, *capability) if gpu_mb else contextlib.nullcontext()
    with mock.patch.dict(os.environ, env or {}), card:  # resolving sets variables
        return dry_run.resolve(["--model-path", str(model), *shlex.split(f"{device} {flags}")])

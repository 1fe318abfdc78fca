"""Resolve a launch command in this process, as `sglang.launch_server` does before it starts."""

import argparse
import contextlib
import functools
import os
import shlex
import sys
from unittest import mock

H100_MB = 80 * 1024


@functools.cache
def parser():
    from sglang.srt.server_args import ServerArgs

    command = argparse.ArgumentParser()
    ServerArgs.add_cli_args(command)
    return command


def published_flags():
    """A release that has dropped the published spelling of the graph sizes wants `-decode`."""
    suffix = "" if "--cuda-graph-bs" in parser()._option_string_actions else "-decode"
    return (
        "--trust-remote-code --tp-size 1 --chunked-prefill-size -1 --attention-backend fa3 "
        "--mem-fraction-static 0.82 --max-running-requests 32 --context-length 131072 "
        f"--cuda-graph-max-bs{suffix} 128 --cuda-graph-bs{suffix} 1 2 4 8 16 32 64 128"
    )


@contextlib.contextmanager
def _card(memory_mb, capability):
    """Answer what the launch asks about the card. No kernel runs."""
    with contextlib.ExitStack() as patches:
        asked = mock.patch("torch.cuda.get_device_capability", return_value=capability)
        patches.enter_context(asked)
        for name, module in list(sys.modules.items()):
            if name.startswith("sglang.") and "get_device_memory_capacity" in vars(module):
                memory = mock.patch.object(
                    module, "get_device_memory_capacity", lambda *_: memory_mb
                )
                patches.enter_context(memory)
        yield


def resolve(model, flags="", *, gpu_mb=None, capability=(9, 0), env=None):
    """The resolved `ServerArgs`, for the CPU or for a card with `gpu_mb` of memory."""
    from sglang.srt.scale_seq.compat import args as compat_args
    from sglang.srt.server_args import ServerArgs

    device = "--device cpu"
    if gpu_mb:  # this process has the CPU engine's defaults for these two
        device = "--device cuda --dtype bfloat16 --cuda-graph-backend-prefill breakable"
    given = parser().parse_args(["--model-path", str(model), *shlex.split(f"{device} {flags}")])
    card = _card(gpu_mb, capability) if gpu_mb else contextlib.nullcontext()
    with mock.patch.dict(os.environ, env or {}), card:  # resolving sets variables
        args = ServerArgs.from_cli_args(given)
        if hasattr(args, "resolve_once"):
            args.resolve_once()
    return compat_args.view(args)

"""Resolves a launch as `sglang.launch_server` would, and starts nothing.

`scale-seq doctor` runs it as a module: CARD and then the flags. CARD is JSON, either null for this
machine or `[memory in MiB, major, minor]`. The last line of its output is the verdict, as JSON.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import json
import logging
import sys
from collections.abc import Iterator, Sequence
from logging.handlers import BufferingHandler
from typing import NoReturn
from unittest import mock

from sglang.srt.scale_seq.compat import args as compat_args
from sglang.srt.scale_seq.errors import Refused
from sglang.srt.server_args import ServerArgs


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


@functools.cache
def parser() -> argparse.ArgumentParser:
    ServerArgs.add_cli_args(command := _Parser())
    return command


@contextlib.contextmanager
def assuming_card(memory_mb: float, *capability: int) -> Iterator[None]:
    """Answers what the launch asks about the card. No kernel runs."""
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


def resolve(flags: Sequence[str]) -> ServerArgs:
    server_args = ServerArgs.from_cli_args(parser().parse_args(flags))
    if hasattr(server_args, "resolve_once"):
        server_args.resolve_once()
    server_args.check_server_args()
    return compat_args.view(server_args)


def main(card: str, *flags: str) -> None:
    logging.getLogger("sglang.srt.scale_seq").addHandler(log := BufferingHandler(sys.maxsize))
    refusals, assumed = [], json.loads(card)
    try:
        with assuming_card(*assumed) if assumed else contextlib.nullcontext():
            resolve(flags)
    except Refused as refusal:
        refusals = list(refusal.reasons)
    except (AssertionError, ValueError) as error:  # sglang's own
        refusals = [" ".join(str(error).split())]
    notes = [record.getMessage().removeprefix("Hidden Decoding: ") for record in log.buffer]
    print(json.dumps({"refusals": refusals, "adjustments": notes}))


if __name__ == "__main__":
    main(*sys.argv[1:])

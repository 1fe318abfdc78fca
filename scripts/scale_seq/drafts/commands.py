"""The command line of `draft`. It imports torch and sglang only when it runs."""

from __future__ import annotations

import importlib.util
import math
import os
import time
from pathlib import Path

import click

from scale_seq.drafts.options import Options
from scale_seq.errors import ToolError
from scale_seq.models.gpu import first_gpu
from scale_seq.running import needs_extra
from scale_seq.serving.local import CPU_ENGINE
from scale_seq.stack.options import PATH


@click.command("draft")
@click.argument("model")
@click.argument("out", type=PATH)
@click.argument("server_flags", metavar="[-- SERVER FLAGS]", nargs=-1, type=click.UNPROCESSED)
@click.option(
    "--minutes",
    default=30.0,
    show_default=True,
    type=click.FloatRange(0, 10**6, min_open=True),
    help="For the whole of this run.",
)
@click.option("--data", type=PATH, help="Prompts or chats, as JSON lines.")
@click.option("--init", metavar="DRAFT", help="An EAGLE3 draft to start from.")
@click.option(
    "--disk",
    type=click.FloatRange(0, 10**6, min_open=True),
    metavar="GB",
    help="For the model's states. By default, half of what is free.",
)
@click.option("--device", type=click.Choice(["cuda", "cpu"]), help="By default a GPU, if any.")
def draft_command(
    model: str,
    out: Path,
    server_flags: tuple[str, ...],
    minutes: float,
    data: Path | None,
    init: str | None,
    disk: float | None,
    device: str | None,
) -> None:
    """Train an EAGLE3 draft for a model, with which it decodes faster.

    MODEL is a folder or a Hub name, and OUT a new folder. Without --data the model writes its own
    prompts. The same command resumes a stopped run, and trains a finished one further. Flags after
    `--` go to the server that generates the answers.
    """
    began = time.monotonic()
    if math.isnan(minutes + (disk or 0)):
        raise ToolError("nan is no amount. Give a number.")
    if server_flags and not server_flags[0].startswith("-"):
        raise ToolError(f"{server_flags[0]} is one argument too many. Give MODEL and OUT.")
    spec = importlib.util.find_spec("sglang")
    if not (spec and spec.origin and Path(spec.origin).with_name("srt").joinpath(_NEEDED).exists()):
        raise ToolError(
            "`draft` needs sglang with this stack. Run `scale-seq apply` in the environment that "
            "has sglang, or use `make draft` in a clone."
        )
    device = device or ("cuda" if first_gpu() else "cpu")
    if device == "cpu":
        os.environ.update(CPU_ENGINE)  # before sglang is imported
    with needs_extra("models", "`draft`"):
        from scale_seq.drafts.run import run

    deadline = began + 60 * minutes
    run(Options(model, out.resolve(), deadline, device, data, init, disk, server_flags))


_NEEDED = "scale_seq/states"
COMMANDS = [draft_command]

"""The commands of this folder. Each imports its module when it runs, for a quick start."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any

import click

from scale_seq.errors import ToolError
from scale_seq.running import needs_extra, unwind_when_terminated
from scale_seq.stack.options import PATH, patches_option
from scale_seq.stack.series import Stack


@click.command("doctor", context_settings={"ignore_unknown_options": True})
@click.argument("model", required=False)
@click.argument("other_flags", metavar="[SERVER FLAGS]...", nargs=-1, type=click.UNPROCESSED)
@click.option("--target", type=PATH, help="The sglang to check, as for `apply`.")
@click.option(
    "--gpu-memory",
    type=click.FloatRange(1, 10_000),
    metavar="GIB",
    help="Estimate for a card of this size, not this machine's.",
)
@click.option(
    "--compute-capability",
    type=click.FloatRange(8, 20),
    metavar="X.Y",
    help="That card's, such as 9.0 for an H100. By default the estimate holds from Ampere on.",
)
@click.option("--context-length", type=click.IntRange(1, 2**31), help="As for the server.")
@click.option("--kv-cache-dtype", default="auto", help="As for the server.")
@click.option("--quantization", help="As for the server.")
@click.option(
    "--tp-size", "--tp", type=click.IntRange(1, 1024), default=1, help="As for the server."
)
@click.option("--mem-fraction-static", type=click.FloatRange(0.01, 1), help="As for the server.")
@click.option(
    "--swa-full-tokens-ratio", type=click.FloatRange(0, 1, min_open=True), help="As for the server."
)
@click.option("--disable-hybrid-swa-memory", is_flag=True, help="As for the server.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@patches_option
def doctor_command(
    model: str | None,
    other_flags: tuple[str, ...],
    target: Path | None,
    gpu_memory: float | None,
    compute_capability: float | None,
    as_json: bool,
    stack: Stack,
    **flags: Any,
) -> None:
    """Check the release, the stack, the GPU and the kernels.

    Given a MODEL, as a folder, a config.json or a Hub name, also check it by the server's rules and
    work out how many tokens fit. The config is enough for that: no weights are downloaded. Any
    other of the server's flags may follow MODEL, and the patched sglang then judges them all.
    """
    from scale_seq.models.capacity import Flags
    from scale_seq.models.doctor import diagnose
    from scale_seq.models.rules.flags import refused, spelling

    sizes = (
        gpu_memory,
        compute_capability,
        flags["mem_fraction_static"],
        flags["swa_full_tokens_ratio"],
    )
    if any(math.isnan(value or 0) for value in sizes):
        raise ToolError("nan is no size. Give a number.")
    if model and model.startswith("-"):
        raise ToolError(f"{model} is no option of doctor. Give the server's flags after MODEL.")
    for name in ("kv_cache_dtype", "quantization"):  # a refused value leaves nothing to size
        if flags[name] not in refused.ALLOWED[name]:
            other_flags += (spelling(name), flags.pop(name))
    card = (gpu_memory, compute_capability)
    diagnosis = diagnose(stack, model, target, *card, Flags(**flags), other_flags)
    click.echo(json.dumps(diagnosis.as_json(), indent=2) if as_json else diagnosis)
    raise SystemExit(int(diagnosis.failed))


@click.command("demo-model")
@click.argument("folder", metavar="DIR", type=PATH)
@click.option("--streams", default=2, show_default=True, type=click.IntRange(1, 64))
def demo_model_command(folder: Path, streams: int) -> None:
    """Build a small Hidden Decoding checkpoint that talks.

    It shows the plumbing, not the method's gain in quality.
    """
    with needs_extra("demo", "The demo model"):
        from scale_seq.models.demo import build_demo_model

    with unwind_when_terminated():
        build_demo_model(folder, streams)


@click.command("expand")
@click.argument("source")
@click.argument("folder", metavar="DEST", type=PATH)
@click.option(
    "--streams", required=True, type=click.IntRange(1, 64), help="n, the tables that DEST has."
)
@click.option(
    "--position-scale",
    type=click.FloatRange(1, 64),
    help="SOURCE's own, if scale-seq 0.2 made it and YaRN has since replaced its linear RoPE.",
)
def expand_command(source: str, folder: Path, streams: int, position_scale: float | None) -> None:
    """Give a Qwen3 or a Hidden Decoding checkpoint more streams.

    SOURCE is a folder or a Hub name, and DEST a new folder. The new tables are copies and positions
    are scaled to match, so the model still talks. It gains from its streams only by training.
    """
    with needs_extra("models", "`expand`"):
        from scale_seq.models.expand import expand

    with unwind_when_terminated():
        expand(source, folder, streams, position_scale)
    click.echo(f"{folder} holds the model, with {streams} streams.")


@click.command("verify")
@click.argument("model")
@click.option("--url", default="http://127.0.0.1:30000", show_default=True, help="The server.")
@click.option("--api-key", envvar="SCALE_SEQ_API_KEY", show_envvar=True, help="The server's key.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option(
    "--tokens",
    default=192,
    show_default=True,
    type=click.IntRange(8, 32_768),
    help="The length of the conversation that is compared.",
)
@click.option("--seed", default=0, show_default=True, help="Picks the prompts' tokens.")
@click.option(
    "--timeout",
    default=600,
    show_default=True,
    type=click.IntRange(1, 86_400),
    metavar="SECONDS",
    help="How long to wait for each answer.",
)
def verify_command(
    model: str, url: str, api_key: str | None, as_json: bool, tokens: int, seed: int, timeout: int
) -> None:
    """Check that a running server gives a checkpoint's true log-probabilities.

    MODEL is a folder or a Hub name. Two requests cover prefill, decode and a reused prefix. Exits 0
    on a match, 1 on a mismatch, and 2 if it could not run.
    """
    try:
        with needs_extra("models", "`verify`"):
            from scale_seq.models.verify.compare import compare
            from scale_seq.models.verify.server import Server

        report = compare(model, Server(url, api_key, timeout), tokens, seed)
    except (Exception, KeyboardInterrupt) as error:  # Python would exit 1, which means a mismatch.
        message = str(error) if isinstance(error, ToolError) else f"Could not finish: {error!r}"
        if as_json:
            click.echo(json.dumps({"verdict": "error", "message": message}, indent=2))
        raise ToolError(message) from None
    click.echo(json.dumps(report.as_json(), indent=2) if as_json else report)
    raise SystemExit(int(not report.matches))


COMMANDS = [doctor_command, demo_model_command, expand_command, verify_command]

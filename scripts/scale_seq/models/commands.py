"""The commands of this folder. Each imports its module when it runs, for a quick start."""

from __future__ import annotations

from pathlib import Path

import click

from scale_seq.errors import ToolError
from scale_seq.stack.options import PATH, patches_option
from scale_seq.stack.series import Stack


@click.command("doctor")
@click.argument("model", required=False)
@click.option("--target", type=PATH, help="The sglang to check, as for `apply`.")
@click.option(
    "--gpu-memory",
    type=click.FloatRange(1, 10_000),
    metavar="GIB",
    help="Estimate for a card of this size, not this machine's.",
)
@patches_option
def doctor_command(
    model: str | None, target: Path | None, gpu_memory: float | None, stack: Stack
) -> None:
    """Check the release, the stack, the GPU and the kernels.

    Given a MODEL, as a folder or a downloaded Hub name, also check its config and tensors without
    loading them, and estimate how many tokens fit.
    """
    from scale_seq.models.doctor import diagnose

    diagnosis = diagnose(stack, model, target, gpu_memory)
    click.echo(diagnosis)
    raise SystemExit(int(diagnosis.failed))


@click.command("demo-model")
@click.argument("folder", metavar="DIR", type=PATH)
@click.option("--streams", default=2, show_default=True, type=click.IntRange(1, 64))
def demo_model_command(folder: Path, streams: int) -> None:
    """Build a small Hidden Decoding checkpoint that talks.

    It shows the plumbing, not the method's gain in quality.
    """
    try:
        from scale_seq.models.demo import build_demo_model

        build_demo_model(folder, streams)
    except ModuleNotFoundError as error:
        raise ToolError(
            f"The demo model needs {error.name}. Install this package with its `demo` extra: "
            '`pip install ".[demo]"` in a clone.'
        ) from None


COMMANDS = [doctor_command, demo_model_command]

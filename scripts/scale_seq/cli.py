"""The `scale-seq` command line. Each command imports its own module, so that start-up is quick."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from scale_seq.errors import ToolError
from scale_seq.stack import Stack
from scale_seq.target import find_target

_PATH = click.Path(path_type=Path)
_FILE = click.Path(path_type=Path, exists=True, dir_okay=False)

_target_argument = click.argument("target", type=_PATH, required=False)
_wheel_option = click.option("--wheel", type=_FILE, help="Use this wheel; do not download it.")
_patches_option = click.option(
    "--patches",
    "stack",
    type=_PATH,
    metavar="DIR",
    envvar="SCALE_SEQ_PATCHES",
    callback=lambda _context, _option, root: Stack(root and root.resolve()),
    help="The stack's folder. Default: the patches that came with this command.",
)


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except ToolError as error:
            raise click.ClickException(str(error)) from None
        except BrokenPipeError:
            raise
        except OSError as error:
            raise click.ClickException(
                f"{error}. Check the path, its permissions and the free space, then run this again."
            ) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="sglang-scale-seq")
def main() -> None:
    """Apply and maintain the patches that make sglang serve Hidden Decoding models."""


@main.command("apply")
@_target_argument
@click.option("--check", is_flag=True, help="Only say whether it would work.")
@click.option("--commit", is_flag=True, help="In a git checkout, make one commit a patch.")
@_patches_option
def apply_command(target: Path | None, check: bool, commit: bool, stack: Stack) -> None:
    """Patch sglang, all or nothing.

    TARGET is a git checkout, a source tree, a virtual environment or an installed package.
    By default it is the sglang of the current environment.
    """
    from scale_seq.apply import apply

    click.echo(apply(stack, find_target(target), check=check, commit=commit))


@main.command("revert")
@_target_argument
@click.option("--force", is_flag=True, help="Discard edits to the patched files.")
@_patches_option
def revert_command(target: Path | None, force: bool, stack: Stack) -> None:
    """Restore sglang byte for byte. TARGET is as for `apply`."""
    from scale_seq.revert import revert

    click.echo(revert(stack, find_target(target), force=force))


@main.command("checkout")
@click.argument("folder", metavar="DIR", type=_PATH)
@click.option("--sglang", "version", metavar="VERSION", help="Default: the stack's default.")
@_wheel_option
@_patches_option
def checkout_command(folder: Path, version: str | None, wheel: Path | None, stack: Stack) -> None:
    """Make a git checkout of sglang with one commit a patch."""
    from scale_seq.checkout import create_checkout

    series = create_checkout(stack, folder, version, wheel)
    click.echo(
        f"{folder} holds sglang {series.version} (tag `upstream`) and {len(series.patches)} patches."
    )


@main.command("export")
@click.argument("folder", metavar="[DIR]", type=_PATH, default=".")
@click.option("--check", is_flag=True, help="Write nothing; exit 1 if a file would change.")
@click.option("--force", is_flag=True, help="Overwrite patches that changed since the checkout.")
@_patches_option
def export_command(folder: Path, check: bool, force: bool, stack: Stack) -> None:
    """Write the commits of the checkout in DIR back to patches/."""
    from scale_seq.checkout import Checkout
    from scale_seq.export import export

    result = export(stack, Checkout.open(folder), check=check, force=force)
    for name in result.written:
        click.echo(f"{'Would write' if check else 'Wrote'} {result.root / name}")
    for name in result.deleted:
        click.echo(f"{'Would delete' if check else 'Deleted'} {result.root / name}")
    for warning in result.warnings:
        click.echo(f"Warning: {warning}", err=True)
    if not result.written and not result.deleted:
        click.echo(f"{result.root} is up to date.")
    elif check:
        raise SystemExit(1)


@main.command("demo-model")
@click.argument("folder", metavar="DIR", type=_PATH)
@click.option("--streams", default=2, show_default=True, type=click.IntRange(1, 64))
def demo_model_command(folder: Path, streams: int) -> None:
    """Build a small Hidden Decoding checkpoint that talks.

    It shows the plumbing, not the method's gain in quality.
    """
    try:
        from scale_seq.demo import build_demo_model

        build_demo_model(folder, streams)
    except ModuleNotFoundError as error:
        raise ToolError(
            f"The demo model needs {error.name}. Install this package with its `demo` extra: "
            '`pip install ".[demo]"` in a clone.'
        ) from None

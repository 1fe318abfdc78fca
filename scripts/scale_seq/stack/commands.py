"""The commands of this folder. Each imports its module when it runs, for a quick start."""

from __future__ import annotations

from pathlib import Path

import click

from scale_seq.stack.options import PATH, patches_option, wheel_option
from scale_seq.stack.series import Stack


@click.command("checkout")
@click.argument("folder", metavar="DIR", type=PATH)
@click.option("--sglang", "version", metavar="VERSION", help="Default: the stack's default.")
@wheel_option
@patches_option
def checkout_command(folder: Path, version: str | None, wheel: Path | None, stack: Stack) -> None:
    """Make a git checkout of sglang with one commit a patch."""
    from scale_seq.stack.checkout import create_checkout

    series = create_checkout(stack, folder, version, wheel)
    click.echo(f"{folder} holds sglang {series.version} and {len(series.patches)} patches.")


@click.command("export")
@click.argument("folder", metavar="[DIR]", type=PATH, required=False)
@click.option("--check", is_flag=True, help="Write nothing; exit 1 if a file would change.")
@click.option("--force", is_flag=True, help="Overwrite patches that changed since the checkout.")
@click.option("--regenerate", is_flag=True, help="Only rewrite the releases' generated folders.")
@patches_option
def export_command(
    folder: Path | None, check: bool, force: bool, regenerate: bool, stack: Stack
) -> None:
    """Write the commits of the checkout in DIR back to patches/.

    --regenerate needs no checkout. Run it after a merge, or after editing patches/series by hand.
    """
    from scale_seq.stack import generated
    from scale_seq.stack.checkout import Checkout
    from scale_seq.stack.export import export

    if not regenerate:
        result = export(stack, Checkout.open(folder or Path(".")), check=check, force=force)
    elif folder or force:
        raise click.UsageError("--regenerate reads no checkout. Leave out DIR and --force.")
    else:
        result = generated.regenerate(stack, check=check)
    for name in result.written:
        click.echo(f"{'Would write' if check else 'Wrote'} {result.root / name}")
    for name in result.deleted:
        click.echo(f"{'Would delete' if check else 'Deleted'} {result.root / name}")
    for note in result.notes:
        click.echo(note)
    for warning in result.warnings:
        click.echo(f"Warning: {warning}", err=True)
    if not result.written and not result.deleted:
        click.echo(f"{result.root} is up to date.")
    elif check:
        raise SystemExit(1)


COMMANDS = [checkout_command, export_command]

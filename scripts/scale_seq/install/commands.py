"""The commands of this folder. Each imports its module when it runs, for a quick start."""

from __future__ import annotations

import json
from pathlib import Path

import click

from scale_seq.install.target import find_target
from scale_seq.stack.options import PATH, patches_option
from scale_seq.stack.series import Stack

target_argument = click.argument("target", type=PATH, required=False)
release_option = click.option(
    "--sglang",
    "release",
    metavar="VERSION",
    help="The release that a fork or source tree comes from, if its files leave a doubt.",
)


@click.command("apply")
@target_argument
@click.option("--check", is_flag=True, help="Only say whether it would work.")
@click.option("--commit", is_flag=True, help="In a git checkout, make one commit a patch.")
@release_option
@patches_option
def apply_command(
    target: Path | None, check: bool, commit: bool, release: str | None, stack: Stack
) -> None:
    """Patch sglang, all or nothing.

    TARGET is a git checkout, a source tree, a virtual environment or an installed package.
    By default it is the sglang of the current environment.
    """
    from scale_seq.install.apply import apply

    click.echo(apply(stack, find_target(target), check=check, commit=commit, release=release))


@click.command("status")
@target_argument
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option("--series-only", is_flag=True, help="Print each series' size instead.")
@release_option
@patches_option
def status_command(
    target: Path | None, as_json: bool, series_only: bool, release: str | None, stack: Stack
) -> None:
    """Show the release, the stack on it and any later edits. TARGET is as for `apply`."""
    from scale_seq.install import status

    found = None if series_only else status.read_status(stack, find_target(target), release)
    if as_json:
        click.echo(json.dumps(status.as_json(stack, found), indent=2))
    else:
        click.echo(status.as_text(stack, found))
    if found and found.state is status.State.INTERRUPTED:
        raise SystemExit(1)


@click.command("revert")
@target_argument
@click.option(
    "--force", is_flag=True, help="Also undo edits of the stack's own lines; save a copy."
)
@patches_option
def revert_command(target: Path | None, force: bool, stack: Stack) -> None:
    """Take the stack off, and keep every other change. TARGET is as for `apply`."""
    from scale_seq.install.revert import revert

    click.echo(revert(stack, find_target(target), force=force))


COMMANDS = [apply_command, status_command, revert_command]

"""The commands of this folder. Each imports its module when it runs, for a quick start."""

from __future__ import annotations

from pathlib import Path

import click
from packaging.version import InvalidVersion, Version

from scale_seq.errors import ToolError
from scale_seq.stack.options import PATH, patches_option, wheel_option
from scale_seq.stack.series import DEFAULT_PATCHES, Stack


@click.command("rebase")
@click.option("--onto", metavar="VERSION|latest|PATH", help="A release, or a fork's tree.")
@click.option("--from", "old_version", metavar="VERSION", help="Default: the nearest supported.")
@click.option("--dir", "folder", type=PATH, help="The new checkout. Default: build/rebase-VERSION.")
@click.option("--markdown", type=PATH, metavar="FILE", help="Also write the report here.")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
@click.option("--recheck", type=PATH, metavar="DIR", help="Check a rebased checkout's names again.")
@wheel_option
@patches_option
def rebase_command(
    onto: str | None,
    old_version: str | None,
    folder: Path | None,
    markdown: Path | None,
    as_json: bool,
    recheck: Path | None,
    wheel: Path | None,
    stack: Stack,
) -> None:
    """Carry the stack to another release, in a new checkout, or try it on a fork.

    Exits 1 if a patch conflicts, if an upstream name that our new files use has moved or changed,
    or if a row of the hook table does not fit. With --recheck, exits 1 only while an import or a
    row would stop the start. A fork is never changed, and gets a checkout only with --dir.
    """
    from scale_seq.install.target import find_target
    from scale_seq.rebase import carry, report
    from scale_seq.stack.checkout import Checkout

    if recheck and not (onto or old_version or folder or wheel):
        check = carry.recheck(Checkout.open(recheck))
        click.echo(report.recheck_as_json(check) if as_json else report.recheck_as_text(check))
        _write(markdown, report.recheck_as_markdown(check))
        raise SystemExit(int(check.stops_the_start))
    if recheck or not onto:
        raise click.UsageError(
            "Give either --onto, or --recheck with at most --markdown and --json."
        )
    if _is_release(onto):
        result = carry.rebase(
            stack, onto, old_version=old_version, folder=folder, local_wheel=wheel
        )
    elif wheel:
        raise click.UsageError("--wheel goes with a release, and not with a fork's tree.")
    else:
        fork = find_target(Path(onto).expanduser())
        result = carry.rebase_onto_fork(stack, fork, old_version=old_version, folder=folder)
    patches_folder = None if stack.root == DEFAULT_PATCHES else stack.root
    click.echo(report.as_json(result) if as_json else report.as_text(result, patches_folder))
    _write(markdown, report.as_markdown(result, patches_folder))
    raise SystemExit(int(result.needs_work))


def _is_release(onto: str) -> bool:
    """A folder that is named like a version is given as `./1.0`."""
    try:
        return onto == "latest" or bool(Version(onto))
    except InvalidVersion:
        if Path(onto).expanduser().is_dir():
            return False
        raise ToolError(
            f"{onto!r} is not a release or a folder. Give a version, `latest`, or a fork's tree."
        ) from None


def _write(file: Path | None, text: str) -> None:
    if file:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text, encoding="utf-8")


COMMANDS = [rebase_command]

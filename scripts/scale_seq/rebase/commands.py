"""The commands of this folder. Each imports its module when it runs, for a quick start."""

from __future__ import annotations

from pathlib import Path

import click

from scale_seq.stack.options import PATH, patches_option, wheel_option
from scale_seq.stack.series import DEFAULT_PATCHES, Stack


@click.command("rebase")
@click.option("--onto", metavar="VERSION|latest", help="The release to carry the stack to.")
@click.option("--from", "old_version", metavar="VERSION", help="Default: the nearest supported.")
@click.option("--dir", "folder", type=PATH, help="The new checkout. Default: build/rebase-VERSION.")
@click.option("--markdown", type=PATH, metavar="FILE", help="Also write the report here.")
@click.option("--recheck", type=PATH, metavar="DIR", help="Check a rebased checkout's names again.")
@wheel_option
@patches_option
def rebase_command(
    onto: str | None,
    old_version: str | None,
    folder: Path | None,
    markdown: Path | None,
    recheck: Path | None,
    wheel: Path | None,
    stack: Stack,
) -> None:
    """Carry the stack to another release, in a new checkout.

    Exits 1 if a patch conflicts, or if an upstream name that our new files use has moved or
    changed. With --recheck, exits 1 only while an import is still broken.
    """
    from scale_seq.rebase import carry as rebase
    from scale_seq.rebase import report
    from scale_seq.stack.checkout import Checkout

    if recheck and not (onto or old_version or folder or markdown or wheel):
        findings = rebase.recheck(Checkout.open(recheck))
        click.echo(report.findings_as_text(findings))
        raise SystemExit(int(any(finding.breaks_import for finding in findings)))
    if recheck or not onto:
        raise click.UsageError("Give either --onto, or --recheck by itself.")
    result = rebase.rebase(stack, onto, old_version=old_version, folder=folder, local_wheel=wheel)
    patches_folder = None if stack.root == DEFAULT_PATCHES else stack.root
    click.echo(report.as_text(result, patches_folder))
    if markdown:
        markdown.parent.mkdir(parents=True, exist_ok=True)
        markdown.write_text(report.as_markdown(result, patches_folder), encoding="utf-8")
    raise SystemExit(int(result.needs_work))


COMMANDS = [rebase_command]

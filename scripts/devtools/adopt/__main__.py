"""The command. It runs in the environment that has `scale-seq`."""

from __future__ import annotations

from pathlib import Path

import click

from devtools.adopt.adoption import adopt
from devtools.adopt.page import Outcome
from devtools.project import ROOT
from scale_seq.stack.options import PATH, wheel_option

_EXIT_CODES = {Outcome.ADOPTED: 0, Outcome.SUPPORTED: 0, Outcome.NEEDS_WORK: 1, Outcome.ERROR: 2}


@click.command()
@click.option("--onto", metavar="VERSION|latest", default="latest", help="The release to adopt.")
@click.option("--report", "markdown", type=PATH, help="Also write the report here, as Markdown.")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
@wheel_option
def main(onto: str, markdown: Path | None, as_json: bool, wheel: Path | None) -> None:
    """Rebase onto a release, lock it and test it. Only then write its series, pins and lock.

    Exits 1 if it needs a hand edit, after which a second run goes on, and 2 if it could not run.
    """
    page = adopt(ROOT, onto, wheel)
    click.echo(page.as_json() if as_json else page.as_text())
    if markdown:
        markdown.parent.mkdir(parents=True, exist_ok=True)
        markdown.write_text(page.as_markdown(), encoding="utf-8")
    raise SystemExit(_EXIT_CODES[page.outcome])


if __name__ == "__main__":
    main(prog_name="make adopt")

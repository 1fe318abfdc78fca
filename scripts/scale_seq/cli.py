"""The `scale-seq` command line. Each command imports its own module, so that start-up is quick."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import click

from scale_seq import __version__
from scale_seq.errors import ToolError
from scale_seq.stack import DEFAULT_PATCHES, Stack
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


class _Refusal(click.ClickException):
    exit_code = 2  # As for a usage error. 1 means that a command ran and found something.


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except ToolError as error:
            raise _Refusal(str(error)) from None
        except BrokenPipeError:
            raise
        except OSError as error:
            raise _Refusal(
                f"{error}. Check the path, its permissions and the free space, then run this again."
            ) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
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


@main.command("status")
@_target_argument
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option("--series-only", is_flag=True, help="Print only each series' size. Needs no sglang.")
@_patches_option
def status_command(target: Path | None, as_json: bool, series_only: bool, stack: Stack) -> None:
    """Show the release, the stack on it and any later edits. TARGET is as for `apply`."""
    from scale_seq import status

    found = None if series_only else status.read_status(stack, find_target(target))
    if as_json:
        click.echo(json.dumps(status.as_json(stack, found), indent=2))
    else:
        click.echo(status.as_text(stack, found))
    if found and found.state is status.State.INTERRUPTED:
        raise SystemExit(1)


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
    click.echo(f"{folder} holds sglang {series.version} and {len(series.patches)} patches.")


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


@main.command("rebase")
@click.option("--onto", metavar="VERSION|latest", help="The release to carry the stack to.")
@click.option("--from", "old_version", metavar="VERSION", help="Default: the nearest supported.")
@click.option(
    "--dir", "folder", type=_PATH, help="The new checkout. Default: build/rebase-VERSION."
)
@click.option("--markdown", type=_PATH, metavar="FILE", help="Also write the report here.")
@click.option(
    "--recheck", type=_PATH, metavar="DIR", help="Check a rebased checkout's names again."
)
@_wheel_option
@_patches_option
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
    from scale_seq import rebase, report
    from scale_seq.checkout import Checkout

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


@main.command("doctor")
@click.argument("model", required=False)
@click.option("--target", type=_PATH, help="The sglang to check, as for `apply`.")
@click.option(
    "--gpu-memory",
    type=click.FloatRange(1, 10_000),
    metavar="GIB",
    help="Estimate for a card of this size, not this machine's.",
)
@_patches_option
def doctor_command(
    model: str | None, target: Path | None, gpu_memory: float | None, stack: Stack
) -> None:
    """Check the release, the stack, the GPU and the kernels.

    Given a MODEL, as a folder or a downloaded Hub name, also check its config and tensors without
    loading them, and estimate how many tokens fit.
    """
    from scale_seq.doctor import diagnose

    diagnosis = diagnose(stack, model, target, gpu_memory)
    click.echo(diagnosis)
    raise SystemExit(int(diagnosis.failed))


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

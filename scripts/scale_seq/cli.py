"""The `scale-seq` command line, made of each folder's commands."""

from __future__ import annotations

from typing import Any

import click

from scale_seq import __version__
from scale_seq.drafts.commands import COMMANDS as DRAFTS
from scale_seq.errors import ToolError
from scale_seq.install.commands import COMMANDS as INSTALL
from scale_seq.models.commands import COMMANDS as MODELS
from scale_seq.rebase.commands import COMMANDS as REBASE
from scale_seq.stack.commands import COMMANDS as STACK


class _Refusal(click.ClickException):
    exit_code = 2  # As for a usage error. 1 means that a command ran and found something.


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except ToolError as error:
            raise _Refusal(str(error)) from None
        except MemoryError:
            raise _Refusal("Out of memory. Free some, or run this on a larger machine.") from None
        except BrokenPipeError:
            raise
        except OSError as error:
            raise _Refusal(
                f"{error}. Check the path, its permissions and the free space, then run this again."
            ) from None


@click.group(
    cls=_Commands,
    commands=[*INSTALL, *STACK, *REBASE, *MODELS, *DRAFTS],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__)
def main() -> None:
    """Apply and maintain the patches that make sglang serve Hidden Decoding models."""

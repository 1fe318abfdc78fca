"""The command-line options that say where the stack and a wheel are."""

from pathlib import Path

import click

from scale_seq.stack.series import Stack

PATH = click.Path(path_type=Path)
_FILE = click.Path(path_type=Path, exists=True, dir_okay=False)

wheel_option = click.option("--wheel", type=_FILE, help="Use this wheel; do not download it.")
patches_option = click.option(
    "--patches",
    "stack",
    type=PATH,
    metavar="DIR",
    envvar="SCALE_SEQ_PATCHES",
    callback=lambda _context, _option, root: Stack(root and root.resolve()),
    help="The stack's folder. Default: the patches that came with this command.",
)

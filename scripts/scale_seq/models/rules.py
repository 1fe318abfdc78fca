"""The server's checkpoint rules, imported from the overlay that came with this package."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import module_from_spec, spec_from_file_location
from typing import Any

import ml_dtypes

from scale_seq.errors import ToolError
from scale_seq.stack.new_files import OUR_PACKAGE, OVERLAY
from scale_seq.stack.series import DEFAULT_PATCHES

_FOLDER = DEFAULT_PATCHES / OVERLAY / OUR_PACKAGE / "checkpoint"
_spec: Any = spec_from_file_location("scale_seq_checkpoint", _FOLDER / "__init__.py")
checkpoint: Any = sys.modules.setdefault(_spec.name, module_from_spec(_spec))
_spec.loader.exec_module(checkpoint)
NUMPY = checkpoint.Arrays("np", lambda rows: rows.astype(ml_dtypes.bfloat16))


class NoWeights(ToolError):
    """The folder holds no weights at all, as before a download."""


@contextmanager
def reporting() -> Iterator[None]:
    """A broken rule becomes the tool's error, in the server's words."""
    try:
        yield
    except checkpoint.BadCheckpoint as error:
        kind = NoWeights if isinstance(error, checkpoint.NoWeights) else ToolError
        raise kind(f"{error}.") from None

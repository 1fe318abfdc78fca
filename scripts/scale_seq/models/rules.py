"""The server's checkpoint rules, imported straight from the patches that came with this package."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import ml_dtypes

from scale_seq.errors import ToolError
from scale_seq.stack.patch import PACKAGE_PREFIX
from scale_seq.stack.series import Stack

_PACKAGE = "scale_seq_checkpoint"
_FOLDER = f"{PACKAGE_PREFIX}srt/scale_seq/checkpoint".encode()
_ADDED_FILE = re.compile(
    rb"^--- /dev/null\n\+\+\+ b/%s/(\w+)\.py\n@@.*\n((?:\+.*\n)*)" % _FOLDER, re.MULTILINE
)


class _PatchImporter(Loader):
    """Finds and loads the modules that the patches add to one folder."""

    def __init__(self, stack: Stack) -> None:
        self.sources = {
            f"{_PACKAGE}.{stem.decode()}".removesuffix(".__init__"): re.sub(rb"(?m)^\+", b"", lines)
            for patch in stack.series(stack.default_version).patches
            for stem, lines in _ADDED_FILE.findall(patch.content)
        }
        if _PACKAGE not in self.sources:
            raise ToolError(f"{stack.root} lacks the checkpoint's rules. Install scale-seq again.")

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=name == _PACKAGE) if name in self.sources else None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        exec(compile(self.sources[name], f"<{name}>", "exec"), vars(module))


sys.meta_path.append(_PatchImporter(Stack()))
checkpoint: Any = import_module(_PACKAGE)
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

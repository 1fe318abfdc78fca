"""Keeps the imports of scale-seq 0.1.0 working, for the modules that stand behind a command."""

from __future__ import annotations

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

MOVED = {
    "scale_seq.apply": "scale_seq.install.apply",
    "scale_seq.revert": "scale_seq.install.revert",
    "scale_seq.status": "scale_seq.install.status",
    "scale_seq.target": "scale_seq.install.target",
    "scale_seq.checkout": "scale_seq.stack.checkout",
    "scale_seq.export": "scale_seq.stack.export",
    "scale_seq.report": "scale_seq.rebase.report",
    "scale_seq.demo": "scale_seq.models.demo",
    "scale_seq.doctor": "scale_seq.models.doctor",
    "scale_seq.capacity": "scale_seq.models.capacity",
    "scale_seq.gpu": "scale_seq.models.gpu",
    "scale_seq.model_config": "scale_seq.models.model_config",
    "scale_seq.tensors": "scale_seq.models.tensors",
    # These two names belong to folders, whose `__init__` calls `forward`.
    "scale_seq.stack": "scale_seq.stack.series",
    "scale_seq.rebase": "scale_seq.rebase.carry",
}


class Aliases:
    """The last finder that Python asks. An old name gives the very module that has the new one."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, _Loader()) if name in MOVED else None


class _Loader(Loader):
    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(MOVED[module.__name__])


def forward(package: str, *names: str) -> Callable[[str], Any]:
    """A package's `__getattr__`, which finds these names in the module that it replaced."""

    def find(name: str) -> Any:
        if name not in names:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(MOVED[package]), name)

    return find

"""Check each row of the hook table against the function that it names, by parsing."""

from __future__ import annotations

import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib import import_module
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import Any

import griffe

from scale_seq.errors import ToolError
from scale_seq.rebase.branches import covers
from scale_seq.rebase.symbols import OUR_FOLDER, Revision, module_name, parameters

_PACKAGE = "scale_seq_on_trial"


@dataclass(frozen=True)
class HookFinding:
    target: str
    function: str
    change: str
    expected: str | None  # The row's parameters; None if it does not cover the release.
    found: str | None  # None if the target is missing.

    @property
    def stops_the_start(self) -> bool:
        return self.expected is not None


def check_hooks(rows: list[Any], new: Revision, old_release: str) -> list[HookFinding]:
    """The rows that do not fit `new`, and those that the old release has and the new one lacks."""
    findings = []
    active = [row for row in rows if _parameters_on(row, new.release) is not None]
    for row in rows:
        expected = _parameters_on(row, new.release)
        module, _, name = row.target.partition(":")
        found = _functions(new, module).get(name)
        if expected is None:
            is_replaced = any(a.target == row.target or a.function == row.function for a in active)
            if is_replaced or _parameters_on(row, old_release) is None:
                continue
            state = "is missing" if found is None else f"takes ({found})"
            change = f"{state}, and the row does not cover {new.release}"
        elif found is None:
            places = list(islice(_namesakes(new, name), 3))
            change = f"missing; found {' and '.join(places)}" if places else "missing"
        elif found != expected:
            change = f"takes ({found}), and the row says ({expected})"
        else:
            continue
        findings.append(HookFinding(row.target, row.function, change, expected, found))
    return findings


def idle_modules(rows: list[Any], release: str) -> set[str]:
    """Our modules that the table names, but only for other releases."""

    def modules(chosen: Iterable[Any]) -> set[str]:
        return {module_name(OUR_FOLDER) + row.function.partition(":")[0] for row in chosen}

    return modules(rows) - modules(r for r in rows if _parameters_on(r, release) is not None)


def read_rows(folder: Path) -> list[Any]:
    """Import the table from our package in a checkout, which runs nothing of sglang."""
    if not any(folder.glob("hooks*")):
        return []
    package = sys.modules[_PACKAGE] = ModuleType(_PACKAGE)
    # A copy has no bytecode, which could outlive an edit within the same second.
    with tempfile.TemporaryDirectory() as scratch:
        ignored = shutil.ignore_patterns("__pycache__")
        package.__path__ = [shutil.copytree(folder, f"{scratch}/ours", ignore=ignored)]
        try:
            return list(import_module(f"{_PACKAGE}.hooks").HOOKS)
        except Exception as error:
            raise ToolError(
                f"{OUR_FOLDER}hooks gives no HOOKS when imported alone ({error!r}). Fix it: it may "
                "import only its own parts and `rules`."
            ) from None
        finally:
            for name in [name for name in sys.modules if name.startswith(_PACKAGE)]:
                del sys.modules[name]


def _parameters_on(row: Any, release: str) -> str | None:
    return next((names for key, names in row.releases.items() if covers(key, release)), None)


def _namesakes(revision: Revision, qualified_name: str) -> Iterator[str]:
    """Functions of that name elsewhere: first in the files that define a class of that name."""
    owner, _, last_name = qualified_name.rpartition(".")
    with_class = revision.files_with("-lwF", f"class {owner}") if owner else []
    paths = revision.files_with("-lF", f"def {last_name}(")
    for path in sorted(paths, key=lambda path: path not in with_class):
        module = module_name(path)
        if module.startswith("sglang.srt.") and not path.startswith(OUR_FOLDER):
            for name, found in _functions(revision, module).items():
                if name.rpartition(".")[2] == last_name:
                    yield f"{module}:{name}({found})"


def _functions(revision: Revision, name: str) -> dict[str, str]:
    """The parameters of each function that a module itself defines, by qualified name."""
    module = revision.module(name)
    return {} if module is None else dict(_definitions(module, ""))


def _definitions(scope: griffe.Object, prefix: str) -> Iterator[tuple[str, str]]:
    for name, member in scope.members.items():
        if isinstance(member, griffe.Class):
            yield from _definitions(member, f"{prefix}{name}.")
        elif isinstance(member, griffe.Function):
            yield prefix + name, ", ".join(parameters(member))

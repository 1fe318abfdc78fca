"""Find upstream names that our new files rely on, and that differ in another release.

git merges these files cleanly whatever upstream did, because upstream does not have them.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from importlib.util import resolve_name

import griffe

from scale_seq.rebase.calls import calls_still_fit
from scale_seq.rebase.symbols import Revision, module_name, parameters
from scale_seq.stack.patch import PACKAGE_PREFIX


class Use(Enum):
    IMPORTS = "imports"
    OVERRIDES = "overrides"
    USES = "uses"


@dataclass(frozen=True)
class Finding:
    path: str  # Our file, relative to the package.
    line: int
    use: Use
    name: str
    change: str
    breaks_import: bool = False
    calls_still_fit: bool = False  # Only parameters that the file leaves out have changed.


def find_drift(old: Revision, new: Revision, our_paths: list[str], idle: set[str]) -> list[Finding]:
    """Check our files as `new` has them. Each upstream name is reported once for each use.

    No hook of this release loads the `idle` modules, so they count only if one of ours does.
    """
    ours = {module_name(path) for path in our_paths if path.endswith(".py")}
    findings: dict[tuple[Use, str], Finding] = {}
    files = [_File(new, name, ours) for name in sorted(ours & new.paths.keys())]
    imported = [f"{path}." for file in files for path in file.imported.values()]
    for file in files:
        if file.name in idle and not any(path.startswith(f"{file.name}.") for path in imported):
            continue
        for finding in _Comparison(_File(old, file.name, ours), file).check():
            # Every broken import needs its own edit, so each file's is listed.
            place = finding.path if finding.breaks_import else ""
            key = (finding.use, place + finding.name)
            if key not in findings or findings[key].calls_still_fit > finding.calls_still_fit:
                findings[key] = finding
    overridden = {f.name for f in findings.values() if f.use is Use.OVERRIDES}
    kept = (f for f in findings.values() if f.use is not Use.USES or f.name not in overridden)
    return sorted(kept, key=lambda f: (not f.breaks_import, f.calls_still_fit, f.path, f.line))


class _File:
    """One of our modules in one revision. griffe does not read functions' bodies, so this does."""

    def __init__(self, revision: Revision, name: str, ours: set[str]) -> None:
        self.revision, self.name, self.ours = revision, name, ours
        self.path = revision.paths.get(name, "")
        self.tree = revision.syntax(name) if self.path else ast.Module([], [])
        self.imported = dict(pair for node in ast.walk(self.tree) for pair in self.imports(node))
        classes = (node.name for node in self.tree.body if isinstance(node, ast.ClassDef))
        self._names = self.imported | {own: f"{name}.{own}" for own in classes}

    def imports(self, node: ast.AST) -> Iterator[tuple[str, str]]:
        """The local names that an import statement binds, and to what."""
        if isinstance(node, ast.Import):
            yield from ((alias.asname or alias.name, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = module_name(self.path.rpartition("/")[0])
            origin = resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                yield alias.asname or alias.name, f"{origin}.{alias.name}".removesuffix(".*")

    def evaluate(self, expression: ast.AST) -> griffe.Object | None:
        """What a name, a dotted name or a type annotation stands for."""
        match expression:
            case ast.Name(id=name) | ast.Constant(value=str(name)) if name in self._names:
                return self.revision.definition(self._names[name])
            case ast.Attribute(value=value, attr=name):
                if isinstance(owner := self.evaluate(value), griffe.Module):
                    return self.revision.definition(f"{owner.path}.{name}")
            case ast.Subscript(value=ast.Name(id="Optional"), slice=inner) | ast.BinOp(left=inner):
                return self.evaluate(inner)
            case ast.Subscript(value=generic):
                return self.evaluate(generic)
        return None

    def upstream_classes(self, expressions: list[ast.expr]) -> list[griffe.Class]:
        classes = (c for c in map(self.evaluate, expressions) if isinstance(c, griffe.Class))
        return [a for c in classes for a in (c, *c.mro()) if a.module.path not in self.ours]


@dataclass(frozen=True)
class _Comparison:
    old: _File
    new: _File

    def check(self) -> Iterator[Finding]:
        for node in ast.walk(self.new.tree):
            for _, wanted in self.new.imports(node):
                yield from self._check_import(node, wanted)
            if isinstance(node, ast.ClassDef):
                yield from self._check_subclass(node)
            elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                yield from self._check_arguments(node)
            elif isinstance(node, ast.Call):
                yield from self._check_member(node, Use.USES, [node.func], "__init__")
            elif isinstance(node, ast.Attribute):
                yield from self._check_member(node, Use.USES, [node.value], node.attr)
                owner = self.new.evaluate(node.value)
                if isinstance(owner, griffe.Module) and not node.attr.startswith("__"):
                    yield from self._check_import(node, f"{owner.path}.{node.attr}")

    def _check_import(self, node: ast.AST, wanted: str) -> Iterator[Finding]:
        if not wanted.startswith("sglang."):
            return
        if not self.new.revision.can_import(wanted):
            places = [place.rpartition(".")[0] for place in self.new.revision.places_of(wanted)]
            change = f"moved to {' or '.join(places[:3])}" if places else "gone"
            yield self._finding(node, Use.IMPORTS, wanted, change, breaks_import=True)
        before, after = (file.revision.definition(wanted) for file in (self.old, self.new))
        if before is not None and after is not None and after.module.path not in self.new.ours:
            yield from self._check_signature(node, Use.USES, before.name, before, after)

    def _check_subclass(self, definition: ast.ClassDef) -> Iterator[Finding]:
        own = dict(_defined_in(definition))
        for name, line in own.items():
            yield from self._check_member(line, Use.OVERRIDES, definition.bases, name)
        for node in ast.walk(definition):
            match node:
                case ast.Attribute(value=ast.Name(id="self" | "cls")) if node.attr not in own:
                    yield from self._check_member(node, Use.USES, definition.bases, node.attr)
                case ast.Attribute(value=ast.Call(func=ast.Name(id="super"))):
                    yield from self._check_member(node, Use.USES, definition.bases, node.attr)

    def _check_arguments(
        self, function: ast.FunctionDef | ast.AsyncFunctionDef
    ) -> Iterator[Finding]:
        """Attributes of the arguments whose annotation names one of upstream's classes."""
        arguments = (node for node in ast.walk(function.args) if isinstance(node, ast.arg))
        types = {arg.arg: arg.annotation for arg in arguments if arg.annotation}
        for node in ast.walk(function):
            match node:
                case ast.Attribute(value=ast.Name(id=name)) if name in types:
                    yield from self._check_member(node, Use.USES, [types[name]], node.attr)

    def _check_member(
        self, node: ast.AST, use: Use, classes: list[ast.expr], name: str
    ) -> Iterator[Finding]:
        old_classes, new_classes = (f.upstream_classes(classes) for f in (self.old, self.new))
        before, after = (
            next((owner for owner in owners if name in owner.members), None)
            for owners in (old_classes, new_classes)
        )
        if before is None or not new_classes:  # Not upstream's, or reported with its import.
            return
        shown = f"{before.name}.{name}"
        if after is None:
            yield self._finding(node, use, shown, f"no longer on {new_classes[0].name}")
        else:
            members = before.members[name], after.members[name]
            yield from self._check_signature(node, use, shown, *members)

    def _check_signature(
        self, node: ast.AST, use: Use, name: str, before: object, after: object
    ) -> Iterator[Finding]:
        old, new = (
            parameters(f, mark_defaults=True) if isinstance(f, griffe.Function) else None
            for f in (before, after)
        )
        if old == new:
            return
        if old is None or new is None:
            change = "is now a function" if old is None else "is no longer a function"
            yield self._finding(node, use, name, change)
            return
        gained, lost = [p for p in new if p not in old], [p for p in old if p not in new]
        parts = [f"{v} ({', '.join(p)})" for v, p in (("gained", gained), ("lost", lost)) if p]
        change = "signature " + (" and ".join(parts) or f"reordered to ({', '.join(new)})")
        # An override is called by upstream, which may pass any parameter.
        fit = use is Use.USES and calls_still_fit(self.new.tree, name, old, new)
        yield self._finding(node, use, name, change, calls_still_fit=fit)

    def _finding(self, node: ast.AST, use: Use, name: str, change: str, **flags: bool) -> Finding:
        path = self.new.path.removeprefix(PACKAGE_PREFIX)
        return Finding(path, getattr(node, "lineno", 1), use, name, change, **flags)


def _defined_in(definition: ast.ClassDef) -> Iterator[tuple[str, ast.AST]]:
    for line in definition.body:
        match line:
            case (
                ast.FunctionDef(name=name)
                | ast.AsyncFunctionDef(name=name)
                | ast.Assign(targets=[ast.Name(id=name)])
                | ast.AnnAssign(target=ast.Name(id=name))
            ):
                yield name, line

"""Find upstream names that our new files rely on, and that differ in another release.

git merges these files cleanly whatever upstream did, because upstream does not have them.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum

from scale_seq.rebase.calls import calls_still_fit
from scale_seq.rebase.symbols import (
    Function,
    Import,
    Module,
    Revision,
    Symbol,
    defined_names,
    in_sglang,
    module_name,
    parameters,
)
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


def find_drift(old: Revision, new: Revision, our_paths: list[str]) -> list[Finding]:
    """Check our files as `new` has them. Each upstream name is reported once for each use."""
    comparison = _Comparison(old, new, {module_name(p) for p in our_paths if p.endswith(".py")})
    findings: dict[tuple[Use, str], Finding] = {}
    for name in sorted(comparison.ours):
        if module := new.module(name):
            for finding in comparison.check(module):
                # Every broken import needs its own edit, so each file's is listed.
                place = finding.path if finding.breaks_import else ""
                key = (finding.use, place + finding.name)
                if key not in findings or findings[key].calls_still_fit > finding.calls_still_fit:
                    findings[key] = finding
    overridden = {f.name for f in findings.values() if f.use is Use.OVERRIDES}
    kept = (f for f in findings.values() if f.use is not Use.USES or f.name not in overridden)
    return sorted(kept, key=lambda f: (not f.breaks_import, f.calls_still_fit, f.path, f.line))


@dataclass(frozen=True)
class _Comparison:
    old: Revision
    new: Revision
    ours: set[str]

    def check(self, module: Module) -> Iterator[Finding]:
        for node in ast.walk(module.tree):
            for _, wanted in module.imports(node):
                yield from self._check_import(module, node, wanted)
            if isinstance(node, ast.ClassDef):
                yield from self._check_subclass(module, node)
            elif isinstance(node, Function):
                yield from self._check_arguments(module, node)
            elif isinstance(node, ast.Call):
                yield from self._check_member(module, node, Use.USES, [node.func], "__init__")
            elif isinstance(node, ast.Attribute):
                yield from self._check_member(module, node, Use.USES, [node.value], node.attr)
                owner = self.new.evaluate(module, node.value)
                if owner and not owner.name:
                    yield from self._check_import(module, node, Import(owner.module, node.attr))

    def _check_import(self, module: Module, node: ast.AST, wanted: Import) -> Iterator[Finding]:
        if not in_sglang(wanted.module) or self.ours & {wanted.module, str(wanted)}:
            return
        if wanted.name == "*":
            wanted = Import(wanted.module)
        if self.new.resolve(wanted) is None:
            places = self.new.places_of(wanted)
            change = f"moved to {' or '.join(places[:3])}" if places else "gone"
            yield _finding(module, node, Use.IMPORTS, str(wanted), change, breaks_import=True)
        before, after = (r.resolve(wanted, follow_moves=True) for r in (self.old, self.new))
        if before and after:
            yield from _check_signature(module, node, Use.USES, before, after)

    def _check_subclass(self, module: Module, definition: ast.ClassDef) -> Iterator[Finding]:
        own = defined_names(definition)
        for name, node in own.items():
            yield from self._check_member(module, node, Use.OVERRIDES, definition.bases, name)
        for node in ast.walk(definition):
            match node:
                case ast.Attribute(value=ast.Name(id="self" | "cls")) if node.attr not in own:
                    yield from self._check_member(
                        module, node, Use.USES, definition.bases, node.attr
                    )
                case ast.Attribute(value=ast.Call(func=ast.Name(id="super"))):
                    yield from self._check_member(
                        module, node, Use.USES, definition.bases, node.attr
                    )

    def _check_arguments(self, module: Module, function: Function) -> Iterator[Finding]:
        """Attributes of the arguments whose annotation names one of upstream's classes."""
        arguments = (node for node in ast.walk(function.args) if isinstance(node, ast.arg))
        types = {arg.arg: arg.annotation for arg in arguments if arg.annotation}
        for node in ast.walk(function):
            match node:
                case ast.Attribute(value=ast.Name(id=name)) if name in types:
                    yield from self._check_member(module, node, Use.USES, [types[name]], node.attr)

    def _check_member(
        self, module: Module, node: ast.AST, use: Use, classes: list[ast.expr], name: str
    ) -> Iterator[Finding]:
        old_classes = self._upstream_classes(self.old, self.old.module(module.name), classes)
        before = self.old.member(old_classes, name)
        new_classes = self._upstream_classes(self.new, module, classes)
        if before is None or not new_classes:  # Not upstream's, or reported with its import.
            return
        after = self.new.member(new_classes, name)
        if after is None:
            yield _finding(module, node, use, before.name, f"no longer on {new_classes[0].name}")
        else:
            yield from _check_signature(module, node, use, before, after)

    def _upstream_classes(
        self, revision: Revision, module: Module | None, classes: list[ast.expr]
    ) -> list[Symbol]:
        found = (revision.evaluate(module, expression) for expression in classes if module)
        return [
            a for symbol in found for a in revision.ancestors(symbol) if a.module not in self.ours
        ]


def _check_signature(
    module: Module, node: ast.AST, use: Use, before: Symbol, after: Symbol
) -> Iterator[Finding]:
    if change := _signature_change(before, after):
        # An override is called by upstream, which may pass any parameter.
        fit = use is Use.USES and calls_still_fit(module.tree, before, after)
        yield replace(_finding(module, node, use, before.name, change), calls_still_fit=fit)


def _signature_change(before: Symbol, after: Symbol) -> str | None:
    old, new = parameters(before.node), parameters(after.node)
    if old == new or after.node is None or before.node is None:
        return None
    if old is None or new is None:
        return "is now a function" if old is None else "is no longer a function"
    parts = [
        f"{verb} ({', '.join(names)})"
        for verb, names in (
            ("gained", [name for name in new if name not in old]),
            ("lost", [name for name in old if name not in new]),
        )
        if names
    ]
    return "signature " + (" and ".join(parts) or f"reordered to ({', '.join(new)})")


def _finding(
    module: Module, node: ast.AST, use: Use, name: str, change: str, breaks_import: bool = False
) -> Finding:
    path = module.path.removeprefix(PACKAGE_PREFIX)
    return Finding(path, getattr(node, "lineno", 1), use, name, change, breaks_import)

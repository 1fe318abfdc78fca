"""Look up Python names in one revision of a checkout. griffe parses it; nothing is imported."""

from __future__ import annotations

import ast
import re
from functools import cache
from pathlib import Path
from typing import Any

import griffe

from scale_seq.errors import ToolError
from scale_seq.git import Git
from scale_seq.rebase.branches import OnRelease
from scale_seq.stack.new_files import OUR_PACKAGE
from scale_seq.stack.patch import PACKAGE_PREFIX
from scale_seq.transaction import read_if_present

OUR_FOLDER = f"{PACKAGE_PREFIX}{OUR_PACKAGE}"
_STARS = {griffe.ParameterKind.var_positional: "*", griffe.ParameterKind.var_keyword: "**"}


def module_name(path: str) -> str:
    dotted = path.removeprefix("python/").removesuffix(".py").replace("/", ".")
    return dotted.removesuffix(".__init__")


def parameters(function: griffe.Function, *, mark_defaults: bool = False) -> list[str]:
    """As the hook table has them: `["self", "size", "*", "out"]`. A default's mark is `=`."""
    names: list[str] = []
    for parameter in function.parameters:
        is_starred = any(name.startswith("*") for name in names)
        if parameter.kind is griffe.ParameterKind.keyword_only and not is_starred:
            names.append("*")
        if parameter.kind in _STARS:
            names.append(_STARS[parameter.kind] + parameter.name)
        else:
            names.append(parameter.name + ("=" if mark_defaults and not parameter.required else ""))
    return names


class Revision(griffe.ModulesCollection):
    """sglang at one commit, or in the work tree for None. A module is read when first named."""

    def __init__(self, git: Git, commit: str | None, release: str) -> None:
        super().__init__()
        self.release = release
        self._git = git
        self._commit = [commit] if commit else []
        in_work_tree = ("ls-files", "--cached", "--others", "--exclude-standard")
        listing = ("ls-tree", "-r", "--name-only", commit) if commit else in_work_tree
        self.paths = {module_name(p): p for p in git.lines(*listing) if p.endswith(".py")}
        self._packages = {name.rpartition(".")[0] for name in self.paths} - {""}
        self._extensions = griffe.Extensions(_MoreMembers())
        self._is_parsing = False
        self.module = cache(self._module)
        self.places_of = cache(self._places_of)

    def syntax(self, name: str) -> ast.Module:
        """A module's code as this release runs it."""
        try:
            tree = ast.parse(self._source(name))
        except SyntaxError as error:
            raise _unparsable(self.paths[name], error) from None
        return ast.fix_missing_locations(OnRelease(self.release).visit(tree))

    def can_import(self, path: str) -> bool:
        return self._binding(path) is not None

    def definition(self, path: str) -> griffe.Object | None:
        """What a name stands for, through re-exports and moves. None if it is not sglang's."""
        try:
            found = self.get_member(path)
            return found.final_target if found.is_alias else found
        except (KeyError, griffe.AliasResolutionError, griffe.CyclicAliasError):
            return None

    def get_member(self, key: Any) -> Any:
        """griffe's way to an import or a base class. A name that has one new place is followed."""
        if self._is_parsing:  # griffe asks then only for docstrings and labels, and would recurse.
            raise KeyError(key)
        found = self._binding(key)
        if found is None and key.startswith("sglang.") and len(self.places_of(key)) == 1:
            found = self._binding(self.places_of(key)[0])
        if found is None:
            raise KeyError(key)
        return found

    def files_with(self, *grep_options: str) -> list[str]:
        """The output lines of `git grep` over the package's Python files."""
        found = self._git.attempt("grep", *grep_options, *self._commit, "--", "*.py") or ""
        return [line[line.index(PACKAGE_PREFIX) :] for line in found.splitlines()]

    def _binding(self, path: str) -> griffe.Object | griffe.Alias | None:
        origin, _, name = path.rpartition(".")
        module = self.module(origin)
        if module is not None and name in module.members:
            return module.members[name]
        if module is None or self.module(path) is not None:
            return self.module(path)
        for member in module.members.values():
            star = member.wildcard if isinstance(member, griffe.Alias) else None
            if star and (source := self.module(star)) is not None and name in source.members:
                return source.members[name]
        if "__getattr__" in module.members and re.search(f"['\"]{name}['\"]", self._source(origin)):
            return griffe.Attribute(name, parent=module)  # Made on demand.
        return None

    def _places_of(self, path: str) -> list[str]:
        """The other full names that end as this one does: top-level definitions, or modules."""
        last = path.rpartition(".")[2]
        pattern = f"^((class|def|async def) {last}[^A-Za-z0-9_]|{last}(: .*)? = )"
        found = [f"{module_name(file)}.{last}" for file in self.files_with("-lE", pattern)]
        found = found or [name for name in self.paths if name.endswith(f".{last}")]
        found = [name for name in found if not name.startswith(module_name(OUR_FOLDER))]
        # sglang holds several servers with names in common: prefer the one that we came from.
        subsystem = ".".join(path.split(".")[:2]) + "."
        return [name for name in found if name.startswith(subsystem)] or found

    def _source(self, name: str) -> str:
        if self._commit:
            source = self._git.run("cat-file", "blob", f"{self._commit[0]}:{self.paths[name]}")
        else:
            source = read_if_present(self._git.folder / self.paths[name]) or b""
        return source.decode("utf-8-sig", errors="replace")

    def _module(self, name: str) -> griffe.Module | None:
        if name not in self.paths and name not in self._packages:
            return None
        path = self.paths.get(name, "__init__.py")
        *packages, last = name.split(".")
        parent = None  # Empty ones will do: they give the module its full name.
        for package in packages:
            parent = griffe.Module(package, filepath=Path("__init__.py"), parent=parent)
        self._is_parsing = True
        try:
            code = self._source(name) if name in self.paths else ""
            return griffe.visit(
                last,
                Path(path),
                ast.unparse(self.syntax(name)) if path.startswith(OUR_FOLDER) else code,
                extensions=self._extensions,
                parent=parent,
                modules_collection=self,
            )
        except SyntaxError as error:
            raise _unparsable(path, error) from None
        finally:
            self._is_parsing = False


def _unparsable(path: str, error: SyntaxError) -> ToolError:
    return ToolError(
        f"{path} does not parse at line {error.lineno}: {error.msg}. Fix the file, or run "
        "scale-seq on a Python as new as that release needs."
    )


class _MoreMembers(griffe.Extension):
    """The members that griffe does not see."""

    def __init__(self) -> None:
        self._rebuilt: list[griffe.Class] = []

    def on_class_members(self, *, node: Any, cls: griffe.Class, **_: Any) -> None:
        """`self.x = ...` outside `__init__`: upstream splits its constructors into steps."""
        for inner in ast.walk(node):
            match inner:
                case ast.Attribute(value=ast.Name(id="self"), ctx=ast.Store(), attr=name):
                    if name not in cls.members:
                        cls.set_member(name, griffe.Attribute(name))

    def on_attribute_node(self, *, node: Any, agent: Any, **_: Any) -> None:
        match node:
            case ast.Assign(targets=[ast.Name(id=name)]):
                if isinstance(replaced := agent.current.members.get(name), griffe.Class):
                    self._rebuilt.append(replaced)
            case ast.Assign(targets=[ast.Tuple(elts=parts)]):  # `a, b = ...`
                for name in (part.id for part in parts if isinstance(part, ast.Name)):
                    agent.current.set_member(name, griffe.Attribute(name))

    def on_module_members(self, *, node: Any, mod: griffe.Module, **_: Any) -> None:
        """`ServerArgs` is rebuilt at run time, with the fields of a list of classes."""
        while self._rebuilt:
            cls = self._rebuilt.pop()
            values = (line.value for line in node.body if isinstance(line, ast.Assign))
            listed = (e for value in values if isinstance(value, ast.List) for e in value.elts)
            cls.bases += [f"{mod.path}.{e.id}" for e in listed if isinstance(e, ast.Name)]
            mod.set_member(cls.name, cls)

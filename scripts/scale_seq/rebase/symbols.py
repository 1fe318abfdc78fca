"""Look up Python names in one revision of a checkout, by parsing it. Nothing is imported."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from importlib.util import resolve_name

from scale_seq.errors import ToolError
from scale_seq.git import Git, GitError
from scale_seq.stack.patch import PACKAGE_PREFIX
from scale_seq.transaction import read_if_present

Function = ast.FunctionDef | ast.AsyncFunctionDef


@dataclass(frozen=True)
class Symbol:
    """Where a name is defined. `node` is None for a module, or for another package's name."""

    module: str
    name: str = ""
    node: ast.AST | None = None


@dataclass(frozen=True)
class Import:
    module: str
    name: str = ""  # Empty for the module itself.

    def __str__(self) -> str:
        return f"{self.module}.{self.name}".rstrip(".")


@dataclass
class Module:
    name: str
    path: str
    tree: ast.Module
    bindings: dict[str, ast.AST | Import] = field(default_factory=dict)
    star_imports: list[str] = field(default_factory=list)

    @cached_property
    def inner_imports(self) -> dict[str, Import]:
        """Every import, those inside functions too."""
        return dict(pair for node in ast.walk(self.tree) for pair in self.imports(node))

    def may_supply_lazily(self, name: str) -> bool:
        """Whether the module has a `__getattr__`, and spells the name in a string."""
        return "__getattr__" in self.bindings and any(
            isinstance(node, ast.Constant) and node.value == name for node in ast.walk(self.tree)
        )

    def ingredients(self, class_name: str) -> list[ast.expr]:
        """For a class that is rebuilt at run time, the classes that may lend it their fields.

        That is how `ServerArgs` is made in some releases: from a module-level list of classes.
        """
        nodes = list(scope_nodes(self.tree))
        targets = (t for node in nodes if isinstance(node, ast.Assign) for t in node.targets)
        if not any(isinstance(t, ast.Name) and t.id == class_name for t in targets):
            return []
        return [e for node in nodes if isinstance(node, ast.List | ast.Tuple) for e in node.elts]

    def imports(self, node: ast.AST) -> Iterator[tuple[str, Import]]:
        """The local names that an import statement binds, and to what."""
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield alias.asname or alias.name, Import(alias.name)
        elif isinstance(node, ast.ImportFrom):
            is_package = self.path.endswith("/__init__.py")
            package = self.name if is_package else self.name.rpartition(".")[0]
            origin = resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                yield alias.asname or alias.name, Import(origin, alias.name)


def in_sglang(module: str) -> bool:
    return module.partition(".")[0] == "sglang"


def module_name(path: str) -> str:
    dotted = path.removeprefix("python/").removesuffix(".py").replace("/", ".")
    return dotted.removesuffix(".__init__")


def scope_nodes(scope: ast.AST) -> Iterator[ast.AST]:
    """The nodes of a module or class body, through `if` and `try` but not into definitions."""
    for node in ast.iter_child_nodes(scope):
        yield node
        if not isinstance(node, Function | ast.ClassDef):
            yield from scope_nodes(node)


def parameters(node: ast.AST | None) -> tuple[str, ...] | None:
    """A function's parameters, such as `("self", "size=", "*", "out")`; `=` marks a default."""
    if not isinstance(node, Function):
        return None
    if any(ast.unparse(d).endswith(("property", ".setter")) for d in node.decorator_list):
        return None
    args = node.args
    positional = [arg.arg for arg in args.posonlyargs + args.args]
    num_required = len(positional) - len(args.defaults)
    names = positional[:num_required] + [f"{name}=" for name in positional[num_required:]]
    if args.vararg or args.kwonlyargs:
        names.append("*args" if args.vararg else "*")
    for arg, default in zip(args.kwonlyargs, args.kw_defaults, strict=True):
        names.append(f"{arg.arg}=" if default else arg.arg)
    return (*names, "**kwargs") if args.kwarg else tuple(names)


def defined_names(scope: ast.AST) -> dict[str, ast.AST]:
    """What a module or class body defines or assigns."""
    names: dict[str, ast.AST] = {}
    for node in scope_nodes(scope):
        if isinstance(node, Function | ast.ClassDef):
            names[node.name] = node
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.setdefault(node.id, node)
    return names


class Revision:
    """The sglang package at one commit, or in the work tree when `commit` is None."""

    def __init__(self, git: Git, commit: str | None) -> None:
        self._git = git
        self._commit = [commit] if commit else []
        listing = ("ls-tree", "-r", "--name-only", commit) if commit else ("ls-files",)
        self._paths = {module_name(p): p for p in git.lines(*listing) if p.endswith(".py")}
        self._packages = {name.rpartition(".")[0] for name in self._paths}
        self._modules: dict[str, Module] = {}
        self._members: dict[ast.AST, dict[str, ast.AST]] = {}
        self._ancestors: dict[Symbol, list[Symbol]] = {}
        self._searches: dict[Import, list[str]] = {}

    def module(self, name: str) -> Module | None:
        if name in self._paths and name not in self._modules:
            self._modules[name] = self._parse(name, self._paths[name])
        return self._modules.get(name)

    def resolve(
        self, wanted: Import, *, follow_moves: bool = False, seen: tuple[Import, ...] = ()
    ) -> Symbol | None:
        """Follow re-exports to the definition; None if the import would fail.

        With `follow_moves`, a name that is gone but defined in one other place is taken from there.
        """
        if not in_sglang(wanted.module):
            return Symbol(wanted.module, wanted.name)
        module = self.module(wanted.module) if wanted.name and wanted not in seen else None
        bound = module.bindings.get(wanted.name) if module else None
        if isinstance(bound, ast.AST):
            return Symbol(wanted.module, wanted.name, bound)
        if bound:
            return self.resolve(bound, follow_moves=follow_moves, seen=(*seen, wanted))
        if str(wanted) in self._paths or str(wanted) in self._packages:
            return Symbol(str(wanted))
        for origin in module.star_imports if module else []:
            if found := self.resolve(Import(origin, wanted.name), seen=(*seen, wanted)):
                return found
        if module and module.may_supply_lazily(wanted.name):
            return Symbol(wanted.module, wanted.name)
        if follow_moves and wanted not in seen and len(places := self.places_of(wanted)) == 1:
            return self.resolve(Import(places[0], wanted.name))
        return None

    def evaluate(self, module: Module, expression: ast.AST | None) -> Symbol | None:
        """What a name, a dotted name or a type annotation in `module` stands for."""
        match expression:
            case ast.Name(id=name):
                is_global = name in module.bindings
                wanted = Import(module.name, name) if is_global else module.inner_imports.get(name)
                return self.resolve(wanted, follow_moves=True) if wanted else None
            case ast.Attribute(value=value, attr=name):
                owner = self.evaluate(module, value)
                if owner and not owner.name:
                    return self.resolve(Import(owner.module, name), follow_moves=True)
            case ast.Constant(value=str(name)):
                return self.evaluate(module, ast.Name(id=name))
            case ast.Subscript(value=ast.Name(id="Optional"), slice=inner) | ast.BinOp(left=inner):
                return self.evaluate(module, inner)
            case ast.Subscript(value=generic):
                return self.evaluate(module, generic)
        return None

    def ancestors(self, symbol: Symbol | None) -> list[Symbol]:
        """A class of sglang's and its bases, nearest first; empty for anything else."""
        if symbol is None or not isinstance(symbol.node, ast.ClassDef):
            return []
        if symbol not in self._ancestors:
            module = self._modules[symbol.module]
            self._ancestors[symbol] = [symbol]  # Set first, for a class that names itself.
            for base in symbol.node.bases + module.ingredients(symbol.name):
                self._ancestors[symbol] += self.ancestors(self.evaluate(module, base))
        return self._ancestors[symbol]

    def member(self, classes: list[Symbol], name: str) -> Symbol | None:
        """The first of the classes to have a method, field or `self.` attribute of this name."""
        for owner in classes:
            if owner.node and (node := self._members_of(owner.node).get(name)):
                return Symbol(owner.module, f"{owner.name}.{name}", node)
        return None

    def places_of(self, wanted: Import) -> list[str]:
        """The modules that define a name at their top level, or that have a module's last name."""
        if wanted not in self._searches:
            last = str(wanted).rpartition(".")[2]
            pattern = f"^((class|def|async def) {last}[^A-Za-z0-9_]|{last}(: .*)? = )"
            places = self.files_with("-l", "-E", "-e", pattern) if wanted.name else []
            found = [module_name(path) for path in places]
            if not found and not wanted.name:
                found = [name for name in self._paths if name.endswith(f".{last}")]
            # sglang holds several servers with names in common: prefer the one that we came from.
            subsystem = ".".join(wanted.module.split(".")[:2]) + "."
            self._searches[wanted] = [m for m in found if m.startswith(subsystem)] or found
        return self._searches[wanted]

    def files_with(self, *grep_options: str) -> list[str]:
        """The output lines of `git grep` over the package's Python files."""
        try:
            lines = self._git.lines("grep", *grep_options, *self._commit, "--", "*.py")
        except GitError:  # No match.
            return []
        return [line[line.index(PACKAGE_PREFIX) :] for line in lines]

    def _members_of(self, definition: ast.AST) -> dict[str, ast.AST]:
        if definition not in self._members:
            assigned: dict[str, ast.AST] = {}
            for node in ast.walk(definition):
                match node:
                    case ast.Attribute(value=ast.Name(id="self"), ctx=ast.Store()):
                        assigned[node.attr] = node
            self._members[definition] = assigned | defined_names(definition)
        return self._members[definition]

    def _parse(self, name: str, path: str) -> Module:
        if self._commit:
            source = self._git.run("cat-file", "blob", f"{self._commit[0]}:{path}")
        else:
            source = read_if_present(self._git.folder / path) or b""
        try:
            module = Module(name, path, ast.parse(source))
        except SyntaxError as error:
            raise ToolError(
                f"{path} does not parse at line {error.lineno}: {error.msg}. Fix the file, or "
                "run scale-seq on a Python as new as that release needs."
            ) from None
        for node in scope_nodes(module.tree):
            for local_name, origin in module.imports(node):
                if local_name == "*":
                    module.star_imports.append(origin.module)
                elif origin != Import(name, local_name):  # Not a package's own submodule.
                    module.bindings.setdefault(local_name, origin)
        for local_name, node in defined_names(module.tree).items():
            # `x = None` after a failed import of x says less than the import does.
            if not isinstance(node, ast.Name) or local_name not in module.bindings:
                module.bindings[local_name] = node
        return module

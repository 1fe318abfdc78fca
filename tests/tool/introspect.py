"""Print what importing a patched sglang shows about the upstream names that our modules use.

This is the independent check on `scale-seq rebase`, which only parses. Run it as a script:
the arguments are our modules' names, then `--`, then any `Class.member` names to look up too.
"""

import ast
import functools
import importlib
import importlib.util
import inspect
import json
import sys
from pathlib import Path


def shape(value):
    """A function's parameters without their types or default values."""
    value = getattr(value, "__func__", value)
    if not callable(value) or inspect.isclass(value):
        return "attribute"
    parameters = inspect.signature(value).parameters.values()
    return [(p.name, p.kind.name, p.default is p.empty) for p in parameters]


@functools.cache
def source_of(owner):
    return Path(inspect.getfile(owner)).read_text()


def member_shape(cls, name):
    if hasattr(cls, name):
        return shape(inspect.getattr_static(cls, name))
    owners = [owner for owner in cls.__mro__ if owner.__module__.startswith("sglang")]
    declared = any(name in inspect.get_annotations(owner) for owner in owners)
    return (
        "attribute" if declared or any(f"self.{name} =" in source_of(o) for o in owners) else None
    )


def reachable(node):
    """As `ast.walk`, less the branches that the tree's own `within` does not take."""
    yield node
    children = ast.iter_child_nodes(node)
    if isinstance(node, ast.If):
        names = {name.id for name in ast.walk(node.test) if isinstance(name, ast.Name)}
        if names == {"within"}:
            releases = importlib.import_module("sglang.srt.scale_seq.compat.releases")
            children = node.body if eval(ast.unparse(node.test), vars(releases)) else node.orelse
    for child in children:
        yield from reachable(child)


def imported_names(module_name):
    tree = ast.parse(Path(importlib.util.find_spec(module_name).origin).read_text())
    for node in reachable(tree):
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("sglang"):
            yield from ((node.module, alias.name) for alias in node.names)


def module_values(module_name):
    """Nothing for a module that needs a GPU package which is not installed."""
    try:
        return list(vars(importlib.import_module(module_name)).values())
    except ModuleNotFoundError as error:
        if error.name not in ("flashinfer", "sgl_kernel"):
            raise
        return []


def introspect(ours, members):
    broken, shapes, classes = set(), {}, {}
    for module_name in ours:
        for origin, name in imported_names(module_name):
            if origin in ours:
                continue
            try:
                value = getattr(__import__(origin, fromlist=[name]), name)
            except (ImportError, AttributeError) as error:
                print(f"{origin}.{name}: {error}", file=sys.stderr)
                broken.add(f"{origin}.{name}")
                continue
            if inspect.isclass(value):
                classes |= {owner.__name__: owner for owner in value.__mro__}
            else:
                shapes[name] = shape(value)
    for module_name in [] if broken else ours:
        for cls in module_values(module_name):
            if not inspect.isclass(cls) or cls.__module__ != module_name:
                continue
            for base in cls.__mro__:
                if base.__module__.startswith("sglang") and base.__module__ not in ours:
                    classes[base.__name__] = base
                    for name in vars(cls).keys() & vars(base).keys():
                        if name == "__init__" or not name.startswith("__"):
                            shapes[f"{base.__name__}.{name}"] = member_shape(base, name)
    for owner, _, name in (member.partition(".") for member in members):
        if owner in classes:
            shapes[f"{owner}.{name}"] = member_shape(classes[owner], name)
    return {"broken": sorted(broken), "shapes": shapes}


if __name__ == "__main__":
    split = sys.argv.index("--")
    print(json.dumps(introspect(sys.argv[1:split], sys.argv[split + 1 :])))

"""Whether a file's calls mean the same under a function's new parameters."""

from __future__ import annotations

import ast
from itertools import takewhile


def calls_still_fit(tree: ast.Module, qualified_name: str, old: list[str], new: list[str]) -> bool:
    """True only if that is certain: the file passes nothing that came, went or moved."""
    differing = set(old).symmetric_difference(new) - {"*"}
    if not all(name.endswith("=") for name in differing):
        return False
    # A keyword may also come from a dict, so any string of the file counts.
    spelled: set[object] = {n.arg for n in ast.walk(tree) if isinstance(n, ast.keyword)}
    spelled |= {n.value for n in ast.walk(tree) if isinstance(n, ast.Constant)}
    if any(name.removesuffix("=") in spelled for name in differing):
        return False
    old_order, new_order = (
        list(takewhile(lambda name: not name.startswith("*"), names)) for names in (old, new)
    )
    passed = old_order[: _num_positional(tree, qualified_name)]
    return passed == new_order[: len(passed)]


def _num_positional(tree: ast.Module, qualified_name: str) -> int | None:
    """The most arguments that the file passes by position, `self` included. None if unknown."""
    owner, _, name = qualified_name.rpartition(".")
    spellings = {name, owner} if name == "__init__" else {name}
    calls = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] in spellings
    ]
    if not calls or any(isinstance(arg, ast.Starred) for call in calls for arg in call.args):
        return None
    return max(len(call.args) for call in calls) + bool(owner)

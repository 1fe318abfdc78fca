"""Keep, of our code that differs by release, only the branches that one release runs."""

from __future__ import annotations

import ast

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from scale_seq.errors import ToolError


def covers(specifiers: str, release: str) -> bool:
    try:
        return SpecifierSet(specifiers).contains(release, prereleases=True)
    except InvalidSpecifier:
        raise ToolError(
            f"{specifiers!r} is not a range of releases. Write one such as '>=0.5.19,<1.0.1'."
        ) from None


class OnRelease(ast.NodeTransformer):
    """Replaces each `if within("..."):` by the branch that the release takes."""

    def __init__(self, release: str) -> None:
        self._release = release

    def visit_If(self, node: ast.If) -> ast.AST | list[ast.stmt]:
        self.generic_visit(node)
        taken = self._truth(node.test)
        return node if taken is None else node.body if taken else node.orelse or [ast.Pass()]

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        self.generic_visit(node)
        taken = self._truth(node.test)
        return node if taken is None else node.body if taken else node.orelse

    def _truth(self, test: ast.expr) -> bool | None:
        """None if the release alone does not decide it."""
        match test:
            case ast.Call(
                func=ast.Name(id="within") | ast.Attribute(attr="within"),
                args=[ast.Constant(value=str(specifiers))],
            ):
                return covers(specifiers, self._release)
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                inner = self._truth(operand)
                return None if inner is None else not inner
            case ast.BoolOp(op=operator, values=values):
                decisive = isinstance(operator, ast.Or)
                truths = {self._truth(value) for value in values}
                if decisive in truths:
                    return decisive
                return None if None in truths else not decisive
        return None

"""Removes the statements of a function on which its result does not depend.

It assumes that nothing raises, and that a call which is given a parameter does not change it.
"""

import ast
from collections.abc import Iterable, Iterator

from changes.utils import syntax

ALWAYS_KEPT = ast.Return | ast.Import | ast.ImportFrom | ast.Global | ast.Nonlocal


def without_dead_code(
    body: list[ast.stmt], parameters: set[str], local: set[str]
) -> list[ast.stmt]:
    """`local` has the names of all the function's variables."""
    return Pruner(parameters, local).pruned(_with_merged_returns(body))


def catches(node: ast.AST) -> bool:
    """Whether it is a statement that may swallow an exception."""
    if isinstance(node, ast.Try | ast.TryStar):
        inside = [it for handler in node.handlers for it in ast.walk(handler)]
        raises_again = all(isinstance(it.body[-1], ast.Raise) for it in node.handlers)
        return not raises_again or any(isinstance(it, ast.Return) for it in inside)
    return isinstance(node, ast.With) and any("suppress" in ast.unparse(it) for it in node.items)


def names_in(node: ast.AST) -> set[str]:
    return {it.id for it in ast.walk(node) if isinstance(it, ast.Name)}


def root_of(node: ast.AST) -> str:
    """The `a` of `a.b[c].d()`."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else ""


def _with_merged_returns(body: list[ast.stmt]) -> list[ast.stmt]:
    """Replace a last `if` or `return` by one `return`, if every way out returns the same."""
    for start in range(len(body)):
        rest = body[start:]
        returns = [it for node in rest for it in _in_scope(node) if isinstance(it, ast.Return)]
        changed = {name for node in rest for name in syntax.names_set_by(node)}
        is_one = len(set(map(ast.dump, returns))) == 1 and not changed & names_in(returns[0])
        if is_one and returns[1:] and _always_returns(rest):
            return [*body[:start], returns[0]]
    return body


def _always_returns(body: list[ast.stmt]) -> bool:
    match body:
        case [*_, ast.If(_, taken, otherwise)]:
            return _always_returns(taken) and _always_returns(otherwise)
    return bool(body) and isinstance(body[-1], ast.Return | ast.Raise)


class Pruner:
    def __init__(self, parameters: set[str], local: set[str]) -> None:
        self.parameters, self.local, self.needed = parameters, local, set(parameters)

    def pruned(self, body: list[ast.stmt]) -> list[ast.stmt]:
        while True:
            before, kept = len(self.needed), self._kept(body)
            if len(self.needed) == before:
                return kept or [ast.Pass()]

    def _kept(self, body: Iterable[ast.stmt]) -> list[ast.stmt]:
        return [kept for it in body if (kept := self._statement(it))]

    def _statement(self, node: ast.stmt) -> ast.stmt | None:
        if isinstance(node, ast.If):
            body, orelse = self._kept(node.body), self._kept(node.orelse)
            if not (body or orelse or self.needed & {*self._changed_by(node.test)}):
                return None
            self.needed |= names_in(node.test)
            return ast.copy_location(ast.If(node.test, body or [ast.Pass()], orelse), node)
        if isinstance(node, ast.With) and not catches(node):
            self.needed.update(*map(names_in, node.items))
            return ast.copy_location(ast.With(node.items, self.pruned(node.body)), node)
        is_kept = any(isinstance(it, ALWAYS_KEPT) for it in _in_scope(node))
        if not (is_kept or self.needed & self.local & {*self._changed_by(node)}):
            return None
        self.needed |= names_in(node)
        return node

    def _changed_by(self, statement: ast.AST) -> Iterator[str]:
        for node in _in_scope(statement):
            match node:
                case ast.FunctionDef(name) | ast.ClassDef(name) | ast.Name(name, ast.Store()):
                    yield name
                case ast.Attribute() | ast.Subscript() if not isinstance(node.ctx, ast.Load):
                    yield root_of(node)
                case ast.Expr(ast.Call(ast.Attribute() as method)) if root_of(method) in self.local:
                    yield root_of(method)
                case ast.Expr(ast.Call() as call):
                    yield from names_in(call) - self.parameters


def _in_scope(node: ast.AST) -> Iterator[ast.AST]:
    """Like `ast.walk`, but it does not enter what has variables of its own."""
    yield node
    if not isinstance(node, syntax.Function | ast.ClassDef | ast.comprehension):
        for child in ast.iter_child_nodes(node):
            yield from _in_scope(child)

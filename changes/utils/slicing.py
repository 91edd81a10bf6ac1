"""Cuts a describe function down to the code that decides who gets its event.

The cut function, called a slice, returns the same audience and scopes, with `...` for the content.
Code that cannot be cut is kept whole, so a slice may read more than it needs to.
"""

import ast
import copy
from collections.abc import Callable, Iterable, Iterator
from functools import partial, update_wrapper
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from changes.utils import syntax

# The arguments of `Change` that have no bearing on who gets it. The first three may be positional.
CONTENT, POSITIONAL = ("type", "data", "subject", "occurred_at"), 3
# How many helpers and decorators deep a `Change` is looked for.
DEEPEST = 3


def audience_slice(function: Any, depth: int = 0) -> Callable[..., Any]:
    """The function itself if there is nothing to cut."""
    if isinstance(function, partial):
        return partial(audience_slice(function.func, depth), *function.args, **function.keywords)
    is_plain = isinstance(function, FunctionType) and depth <= DEEPEST
    # Reading the source of every helper in every library would slow the project's start.
    is_plain = is_plain and (not depth or function.__closure__ or _may_make_changes(function))
    if not is_plain or len(definitions := syntax.definitions_of(function)) != 1:
        return function  # type: ignore[no-any-return]
    code, node = function.__code__, copy.deepcopy(definitions[0])
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    # Fields of the node that run when it is defined have no part in a call.
    node.args.defaults, node.args.kw_defaults = [], [None] * len(node.args.kwonlyargs)
    if isinstance(node, ast.FunctionDef):
        node.name, node.decorator_list = "<slice>", []
    remover = ContentRemover()
    remover.visit(node)

    local, has_cut = {*code.co_varnames, *code.co_cellvars}, remover.has_cut
    known = function.__globals__ | {name: syntax.value_in(it) for name, it in cells.items()}
    for call in [it for it in ast.walk(node) if isinstance(it, ast.Call)]:
        helper = None if _root(call.func) in local else _value_of(call.func, known)
        is_helper = isinstance(helper, FunctionType) and helper is not function
        if is_helper and (sliced := audience_slice(helper, depth + 1)) is not helper:
            cells[name := f"sliced_{len(cells)}_"], has_cut = CellType(sliced), True
            call.func = ast.Name(name, ast.Load())
    if not has_cut or "__class__" in cells:
        return function  # type: ignore[no-any-return]
    if isinstance(node, ast.FunctionDef):
        parameters = {it.arg for it in ast.walk(node.args) if isinstance(it, ast.arg)}
        node.body = Pruner(parameters, local).pruned(node.body)
    return _compiled(node, function, cells)


class ContentRemover(ast.NodeTransformer):
    has_cut = False

    def visit_Call(self, node: ast.Call) -> ast.AST:
        is_change = ast.unparse(node.func).rpartition(".")[2] == "Change"
        if is_change and not any(isinstance(it, ast.Starred) for it in node.args):
            node.args[:POSITIONAL] = [ast.Constant(...) for _ in node.args[:POSITIONAL]]
            for keyword in (it for it in node.keywords if it.arg in CONTENT):
                keyword.value = ast.Constant(...)
            self.has_cut = True
        return self.generic_visit(node)

    # Where an error is caught, computing the content may be what hides the record.

    def visit_Try(self, node: ast.Try) -> ast.AST:
        return node if node.handlers else self.generic_visit(node)

    def visit_With(self, node: ast.With) -> ast.AST:
        return node if _catches(node) else self.generic_visit(node)


class Pruner:
    """Drops the statements on which no `return` depends."""

    def __init__(self, parameters: set[str], local: set[str]) -> None:
        self.needed, self.local = set(parameters), local
        # A call that gets the record is taken to read it, and not to change it.
        self.parameters = parameters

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
            if not (body or orelse):
                return None
            self.needed |= _names(node.test)
            return ast.copy_location(ast.If(node.test, body or [ast.Pass()], orelse), node)
        if isinstance(node, ast.With) and not _catches(node):
            self.needed.update(*map(_names, node.items))
            return ast.copy_location(ast.With(node.items, self.pruned(node.body)), node)
        always = ast.Return | ast.Import | ast.ImportFrom | ast.Global | ast.Nonlocal
        is_needed = any(isinstance(it, always) for it in _outside_definitions(node))
        if not (is_needed or self.needed & self.local & {*self._changed_by(node)}):
            return None
        self.needed |= _names(node)
        return node

    def _changed_by(self, statement: ast.stmt) -> Iterator[str]:
        for node in _outside_definitions(statement):
            match node:
                case ast.FunctionDef(name) | ast.ClassDef(name) | ast.Name(name, ast.Store()):
                    yield name
                case (
                    ast.Attribute(ctx=ast.Store() | ast.Del())
                    | ast.Subscript(ctx=ast.Store() | ast.Del())
                ):
                    yield _root(node)
                case ast.Expr(ast.Call(function) as call):
                    is_method = _root(function) in self.local and isinstance(
                        function, ast.Attribute
                    )
                    yield from [_root(function)] if is_method else _names(call) - self.parameters


def _may_make_changes(function: FunctionType) -> bool:
    return "Change" in function.__globals__ or "Change" in function.__code__.co_names


def _value_of(node: ast.expr, known: dict[str, Any]) -> object:
    """Of a name, or of a module's attribute."""
    if isinstance(node, ast.Attribute):
        module = _value_of(node.value, known)
        return vars(module).get(node.attr) if isinstance(module, ModuleType) else None
    return known.get(node.id) if isinstance(node, ast.Name) else None


def _catches(node: ast.With) -> bool:
    return any("suppress" in ast.unparse(it) for it in node.items)


def _names(node: ast.AST) -> set[str]:
    return {it.id for it in ast.walk(node) if isinstance(it, ast.Name)}


def _root(node: ast.AST) -> str:
    """The `a` of `a.b[c].d()`."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else ""


def _outside_definitions(node: ast.AST) -> Iterator[ast.AST]:
    """Like `ast.walk`, but it leaves out what has variables of its own."""
    yield node
    if not isinstance(node, syntax.Function | ast.ClassDef | ast.comprehension):
        for child in ast.iter_child_nodes(node):
            yield from _outside_definitions(child)


def _compiled(
    node: syntax.Function, original: FunctionType, cells: dict[str, CellType]
) -> Callable[..., Any]:
    """Compile it inside another function, so that the names in `cells` are its free variables."""
    module: Any = ast.parse(f"def outer({', '.join(cells)}): pass")
    module.body[0].body = [node if isinstance(node, ast.FunctionDef) else ast.Expr(node)]
    code = compile(ast.fix_missing_locations(module), original.__code__.co_filename, "exec")
    for _ in ("outer", "the slice"):
        code = [it for it in code.co_consts if isinstance(it, CodeType)][-1]
    closure = tuple(cells[name] for name in code.co_freevars)
    sliced = FunctionType(code, original.__globals__, None, original.__defaults__, closure)
    sliced.__kwdefaults__ = original.__kwdefaults__
    return update_wrapper(sliced, original)

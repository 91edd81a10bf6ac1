"""Parses a function's source, to digest it and to find the literal dict keys in it."""

import ast
import inspect
import linecache
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from types import CellType
from typing import Any

from changes.utils.ids import digest

Function = ast.FunctionDef | ast.Lambda


def syntax_digest(function: Callable[..., Any], seen: tuple[object, ...] = ()) -> str:
    """Digest a function, with the definitions in its file that it uses, at any depth.

    Comments, layout and the version of Python do not affect the digest. Call this while the module
    is imported: later, a deploy may have replaced the file.
    """
    if not (plain := _plain(function)):
        return digest()
    own, by_name = _definitions(plain)
    found = [part for node in own for part in _parts(node)]
    named = {plain.__code__.co_name}
    for node in found:
        for name in (it.id for it in ast.walk(node) if isinstance(it, ast.Name)):
            if name not in named:
                named.add(name)
                found += by_name.get(name, ())
    # A decorator that does not use functools.wraps keeps the real function in its closure.
    values = map(_value, plain.__closure__ or ())
    enclosed = [it for it in values if inspect.isfunction(it) and it not in seen]
    return digest(_form(found), [syntax_digest(it, (*seen, *enclosed)) for it in enclosed])


def keys_passed(function: Callable[..., Any], callee: str, keyword: str) -> set[str]:
    """The keys of each literal dict that `function` passes as `callee(keyword={...})`."""
    calls = [it for it in _nodes(function) if isinstance(it, ast.Call)]
    passed = [it for call in calls if ast.unparse(call.func) == callee for it in call.keywords]
    return {key for it in passed if it.arg == keyword for key in _keys(it.value)}


def keys_returned(function: Callable[..., Any]) -> set[str]:
    """The keys of each literal dict that `function` returns."""
    nodes = _nodes(function)
    returned = [it.value for it in nodes if isinstance(it, ast.Return)]
    returned += [it.body for it in nodes[:1] if isinstance(it, ast.Lambda)]
    return {key for it in returned for key in _keys(it)}


def _keys(node: ast.AST | None) -> list[str]:
    if isinstance(node, ast.IfExp):
        return _keys(node.body) + _keys(node.orelse)
    keys = node.keys if isinstance(node, ast.Dict) else []
    return [it.value for it in keys if isinstance(it, ast.Constant) and isinstance(it.value, str)]


def _nodes(function: Callable[..., Any]) -> list[ast.AST]:
    """A function's syntax nodes. Empty without its source, or if another starts on its line."""
    own = _definitions(plain)[0] if (plain := _plain(function)) else []
    return list(ast.walk(own[0])) if len(own) == 1 else []


def _plain(function: Callable[..., Any]) -> Any:
    """The Python function behind a callable, if there is one."""
    while isinstance(function := inspect.unwrap(function), partial):
        function = function.func
    plain = function if hasattr(function, "__code__") else type(function).__call__
    return plain if hasattr(plain, "__code__") else None


def _definitions(plain: Any) -> tuple[list[Function], dict[str, list[ast.AST]]]:
    """The functions that start on the first line of `plain`, and its file's definitions by name."""
    linecache.checkcache(name := plain.__code__.co_filename)
    by_line, by_name = _index("".join(linecache.getlines(name, plain.__globals__)))
    return by_line.get(plain.__code__.co_firstlineno, []), by_name


def _value(cell: CellType) -> Any:
    with suppress(ValueError):
        return cell.cell_contents


@lru_cache(maxsize=4)
def _index(text: str) -> tuple[dict[int, list[Function]], dict[str, list[ast.AST]]]:
    """A file's functions by their first line, and its top-level definitions by name."""
    module = ast.parse(text)
    by_line, by_name = defaultdict(list), defaultdict[str, list[ast.AST]](list)
    for node in ast.walk(module):
        if isinstance(node, Function):
            by_line[[*getattr(node, "decorator_list", ()), node][0].lineno].append(node)
    for statement in module.body:
        for name in dict.fromkeys(_names_set_by(statement)):
            by_name[name].append(statement)
    return by_line, by_name


def _names_set_by(node: ast.AST) -> Iterator[str]:
    """The names that `node` sets, also under `if` or `try`, or by `A.add(1)` or `A[1] = 2`."""
    match node:
        case ast.FunctionDef(name) | ast.ClassDef(name) | ast.Name(name, ast.Store()):
            yield name
        case ast.Expr(ast.Call(ast.Attribute(ast.Name(name)))) | ast.Subscript(
            ast.Name(name), _, ast.Store()
        ):
            yield name
        case _:
            for child in ast.iter_child_nodes(node):
                yield from _names_set_by(child)


def _parts(function: Function) -> list[ast.AST]:
    """A function's arguments and body, without its name and decorators."""
    return [function.args, *(function.body if isinstance(function.body, list) else [function.body])]


def _form(node: Any) -> Any:
    """Like `ast.dump`, but without docstrings or the empty fields that new Pythons add."""
    if isinstance(node, list):
        return [_form(item) for item in node if not _is_docstring(item)]
    if not isinstance(node, ast.AST):
        return node
    fields = [(name, _form(it)) for name, it in ast.iter_fields(node) if it not in (None, [])]
    return type(node).__name__, fields


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)

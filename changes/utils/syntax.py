"""Parses the source of a project's functions.

Call these while the function's module is imported: later, a deploy may have replaced the file.
"""

import ast
import linecache
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from types import CellType
from typing import Any, NamedTuple

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


class Index(NamedTuple):
    """Of one file."""

    module: ast.Module
    # Its functions by their first line, and its top-level statements by the names that they set.
    by_line: dict[int, list[Function]]
    by_name: dict[str, list[ast.AST]]


def index_of(filename: str, namespace: dict[str, Any] | None = None) -> Index:
    """Empty if the file has no source."""
    linecache.checkcache(filename)
    return _index("".join(linecache.getlines(filename, namespace)))


def definitions_of(function: Any) -> list[Function]:
    """The functions that start on the first line of this Python function."""
    code = function.__code__
    return index_of(code.co_filename, function.__globals__).by_line.get(code.co_firstlineno, [])


def layers(function: Callable[..., Any]) -> Iterator[Any]:
    """The Python functions behind a callable: each decorator's wrapper, and then what it wraps."""
    inner: Any = function
    while inner is not None:
        if isinstance(inner, partial):
            inner = inner.func
            continue
        plain = inner if hasattr(inner, "__code__") else type(inner).__call__
        if hasattr(plain, "__code__"):
            yield plain
        inner = getattr(inner, "__wrapped__", None)


def value_in(cell: CellType) -> Any:
    with suppress(ValueError):
        return cell.cell_contents


def names_set_by(node: ast.AST) -> Iterator[str]:
    """The names that `node` sets, also under `if` or `try`, or by `A.add(1)` or `A[1] = 2`."""
    match node:
        case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
            yield name
        case ast.Name(name, ast.Store()):
            yield name
        case ast.Expr(ast.Call(ast.Attribute(ast.Name(name)))) | ast.Subscript(
            ast.Name(name), _, ast.Store()
        ):
            yield name
        case _:
            for child in ast.iter_child_nodes(node):
                yield from names_set_by(child)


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
    own = [node for plain in list(layers(function))[-1:] for node in definitions_of(plain)]
    return list(ast.walk(own[0])) if len(own) == 1 else []


@lru_cache(maxsize=16)
def _index(text: str) -> Index:
    module = ast.parse(text)
    by_line, by_name = defaultdict(list), defaultdict[str, list[ast.AST]](list)
    for node in ast.walk(module):
        if isinstance(node, Function):
            by_line[[*getattr(node, "decorator_list", ()), node][0].lineno].append(node)
    for statement in module.body:
        for name in dict.fromkeys(names_set_by(statement)):
            by_name[name].append(statement)
    return Index(module, dict(by_line), dict(by_name))

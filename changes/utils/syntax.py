"""A digest of a function's text that comments, layout and the version of Python leave alone."""

import ast
import inspect
import linecache
from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

from changes.utils.ids import digest

Function = ast.FunctionDef | ast.Lambda


def syntax_digest(function: Callable[..., Any]) -> str:
    """Covers the functions, classes and constants of its own file that it names, at any depth.

    Call it as the module is imported: later, a deploy may have replaced the file.
    """
    while isinstance(function := inspect.unwrap(function), partial):
        function = function.func
    plain: Any = function if hasattr(function, "__code__") else type(function).__call__
    code = plain.__code__
    linecache.checkcache(code.co_filename)
    text = "".join(linecache.getlines(code.co_filename, plain.__globals__))
    by_line, by_name = _index(text)
    found = [part for node in by_line.get(code.co_firstlineno, ()) for part in _parts(node)]
    named = {code.co_name}
    for node in found:
        for name in (it.id for it in ast.walk(node) if isinstance(it, ast.Name)):
            if name not in named:
                named.add(name)
                found += by_name.get(name, ())
    return digest(_form(found))


@lru_cache(maxsize=4)
def _index(text: str) -> tuple[dict[int, list[Function]], dict[str, list[ast.AST]]]:
    """A file's functions by their first line, and its top-level definitions by name."""
    module = ast.parse(text)
    by_line, by_name = defaultdict(list), defaultdict[str, list[ast.AST]](list)
    for node in ast.walk(module):
        if isinstance(node, Function):
            by_line[[*getattr(node, "decorator_list", ()), node][0].lineno].append(node)
    for statement in module.body:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            by_name[statement.name].append(statement)
        elif isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
            for node in ast.walk(statement):
                if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                    by_name[node.id].append(statement)
    return by_line, by_name


def _parts(function: Function) -> list[ast.AST]:
    """Without its name and decorators."""
    return [function.args, *(function.body if isinstance(function.body, list) else [function.body])]


def _form(node: Any) -> Any:
    """Unlike `ast.dump`, without the empty fields that each release of Python adds."""
    if isinstance(node, list):
        return [_form(item) for item in node if not _is_docstring(item)]
    if not isinstance(node, ast.AST):
        return node
    fields = [(name, _form(it)) for name, it in ast.iter_fields(node) if it not in (None, [])]
    return type(node).__name__, fields


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)

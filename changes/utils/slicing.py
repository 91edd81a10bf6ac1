"""Cuts a describe function down to the code that decides who gets its event.

The cut function, called a slice, returns the same audience and scopes, with `...` for the content.
Code that cannot be cut is kept whole, so a slice may read more than it needs to.
"""

import ast
import copy
import inspect
from collections.abc import Callable, Iterator
from functools import partial, update_wrapper
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from changes.utils import syntax
from changes.utils.attempts import attempt
from changes.utils.dead_code import catches, names_in, root_of, without_dead_code

# The arguments of `Change` that have no bearing on who gets it. The first three may be positional.
CONTENT, POSITIONAL = ("type", "data", "subject", "occurred_at"), 3
# How many helpers and decorators deep a `Change` is looked for.
DEEPEST = 3


class Slice(NamedTuple):
    function: Callable[..., Any]
    # The names and positions of the parameters that it does not use.
    unused: set[str | int]


def audience_slice(function: Any, model: type | None = None) -> Callable[..., Any]:
    """The function itself if there is nothing to cut. `model` is the class of its record."""
    if isinstance(function, partial):
        return partial(audience_slice(function.func), *function.args, **function.keywords)
    if type(function) is FunctionType:
        found = attempt(lambda: _slice(function, [model], 0), None)
        return found.function if found else function
    owner = function.__self__ if isinstance(function, MethodType) else function
    method = function.__func__ if isinstance(function, MethodType) else type(function).__call__
    found = attempt(lambda: _slice(method, [type(owner), model], 0), None)
    return MethodType(found.function, owner) if found else function


def _slice(function: Any, classes: list[type | None], depth: int) -> Slice | None:
    """`classes` has those of the first arguments, where they are known."""
    if not _is_worth_reading(function, depth):
        return None
    if len(definitions := syntax.definitions_of(function)) != 1:
        return None
    code, node = function.__code__, copy.deepcopy(definitions[0])
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    # Defaults and decorators ran when the function was defined, so the copy must not run them.
    node.args.defaults, node.args.kw_defaults = [], [None] * len(node.args.kwonlyargs)
    if not isinstance(node, ast.Lambda):
        node.name, node.decorator_list = "<slice>", []
    positional = code.co_varnames[: code.co_argcount]
    local = {*code.co_varnames, *code.co_cellvars}
    known = function.__globals__ | {name: syntax.value_in(it) for name, it in cells.items()}
    known = {name: value for name, value in known.items() if name not in local}
    class_of = dict(zip(positional, classes, strict=False))

    has_cut = False
    for call in list(_uncaught_calls(node)):
        if ast.unparse(call.func).rpartition(".")[2] == "Change":
            has_cut |= _leave_out_content(call)
            continue
        helper, arguments = _callee(call, known, class_of)
        given = [class_of.get(it.id) if isinstance(it, ast.Name) else None for it in arguments]
        # A decorator passes on what it has got.
        if arguments and isinstance(arguments[0], ast.Starred) and not positional:
            given = classes
        if helper is not function and (found := _slice(helper, given, depth + 1)):
            cells[name := f"sliced_{len(cells)}_"], has_cut = CellType(found.function), True
            call.func, call.args = ast.Name(name, ast.Load()), arguments
            _leave_out(call, found.unused)
    if not has_cut or "__class__" in cells:
        return None

    parameters = {it.arg for it in ast.walk(node.args) if isinstance(it, ast.arg)}
    if not isinstance(node, ast.Lambda):
        node.body = without_dead_code(node.body, parameters, local)
    unused = parameters - names_in(node)
    places = {place for place, name in enumerate(positional) if name in unused}
    return Slice(_compiled(node, function, cells), {*unused, *places})


def _is_worth_reading(function: Any, depth: int) -> bool:
    """Reading the source of every helper in every library would slow the project's start."""
    if type(function) is not FunctionType or depth > DEEPEST:
        return False
    knows_changes = "Change" in function.__globals__ or "Change" in function.__code__.co_names
    return bool(not depth or function.__closure__ or knows_changes)


def _uncaught_calls(node: ast.AST) -> Iterator[ast.Call]:
    """Where an error is caught, computing the content may be what hides the record."""
    if isinstance(node, ast.Call):
        yield node
    for child in () if catches(node) else ast.iter_child_nodes(node):
        yield from _uncaught_calls(child)


def _callee(
    call: ast.Call, known: dict[str, Any], class_of: dict[str, type | None]
) -> tuple[object, list[ast.expr]]:
    """The function that a call leads to, if that is known, and its positional arguments."""
    match call.func:
        case ast.Attribute(ast.Name(name) as instance, method) if class_of.get(name):
            return inspect.getattr_static(class_of[name], method, None), [instance, *call.args]
    return _value_of(call.func, known) if root_of(call.func) in known else None, call.args


def _value_of(node: ast.expr, known: dict[str, Any]) -> object:
    """Of a name, or of a module's attribute. `isinstance` would evaluate a lazy object."""
    if isinstance(node, ast.Attribute):
        module = _value_of(node.value, known)
        return vars(module).get(node.attr) if type(module) is ModuleType else None
    return known.get(node.id) if isinstance(node, ast.Name) else None


def _leave_out_content(call: ast.Call) -> bool:
    """Calls that differ only in their content come out equal."""
    if any(isinstance(it, ast.Starred) for it in call.args):
        return False
    call.args[:POSITIONAL] = [ast.Constant(...)] * POSITIONAL
    call.keywords = [it for it in call.keywords if it.arg not in CONTENT]
    return True


def _leave_out(call: ast.Call, arguments: set[str | int]) -> None:
    if any(isinstance(it, ast.Starred) for it in call.args):
        return
    call.args = [ast.Constant(...) if n in arguments else it for n, it in enumerate(call.args)]
    for keyword in (it for it in call.keywords if it.arg in arguments):
        keyword.value = ast.Constant(...)


def _compiled(
    node: syntax.Function, original: FunctionType, cells: dict[str, CellType]
) -> Callable[..., Any]:
    """Compile it inside another function, so that the names in `cells` are its free variables."""
    module: Any = ast.parse(f"def outer({', '.join(cells)}): pass")
    module.body[0].body = [ast.Expr(node) if isinstance(node, ast.Lambda) else node]
    code = compile(ast.fix_missing_locations(module), original.__code__.co_filename, "exec")
    for _ in ("outer", "the slice"):
        code = [it for it in code.co_consts if isinstance(it, CodeType)][-1]
    closure = tuple(cells[name] for name in code.co_freevars)
    sliced = FunctionType(code, original.__globals__, None, original.__defaults__, closure)
    sliced.__kwdefaults__ = original.__kwdefaults__
    return update_wrapper(sliced, original)

"""Digests a function together with the project's code that it uses, in any file.

It reads only source text, so every process of one release gets the same digest. Comments, layout
and the version of Python do not affect it.
"""

import ast
import re
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import FrameType, FunctionType, MethodType
from typing import Any, NamedTuple

from django.apps import apps
from django.db.models import Model

from changes.utils import syntax
from changes.utils.ids import digest
from changes.utils.prefetch import accessor_of

ENGINE = __name__.partition(".")[0]
# A text that may name attributes, as a serializer's `source` does.
PATH = re.compile(r"[A-Za-z_][\w.]*")

# For each name that a file imports anywhere, the dotted name that it stands for. "*" has modules.
Imports = dict[str, list[str]]


class File(NamedTuple):
    module: str
    syntax: syntax.Index
    imports: Imports


class Site(NamedTuple):
    """A line of code that is running."""

    filename: str
    line: int
    namespace: dict[str, Any]

    @classmethod
    def of(cls, frame: FrameType) -> "Site":
        return cls(frame.f_code.co_filename, frame.f_lineno, frame.f_globals)


def code_digest(
    function: Callable[..., Any],
    model: type[Model] | None = None,
    caller: Site | None = None,
    prefetch_related: Iterable[object] = (),
) -> str:
    """`model` is that of the function's argument. `caller` is the call that declares it."""
    layers = list(syntax.layers(function))
    innermost = function if isinstance(function, type) else layers[-1] if layers else None
    code = UsedCode(str(innermost.__module__).partition(".")[0] if innermost else "")
    code.models += [model] if model else []
    code.add_function(function, caller)
    if caller and not all(isinstance(it, str) for it in prefetch_related):
        code.add_prefetches(caller)
    return digest(_form(code.complete()))


class UsedCode:
    def __init__(self, package: str) -> None:
        # It counts as the project's even if it is installed as a library is.
        self.package = package
        self.found: list[tuple[File, ast.AST]] = []
        self.followed: set[object] = set()
        self.files: dict[str, File] = {}
        # The models that the code may meet, and the names of attributes that it may read.
        self.models: list[type[Model]] = []
        self.words: set[str] = set()

    def add_function(self, function: Callable[..., Any], caller: Site | None = None) -> None:
        for layer in filter(self._is_new, syntax.layers(function)):
            if self._is_projects(str(layer.__module__), layer.__code__.co_filename):
                file = self._file_of(layer.__code__.co_filename, layer.__globals__)
                is_here = caller and caller.filename == layer.__code__.co_filename
                for node in syntax.definitions_of(layer):
                    # A function that calls itself is not added again with its decorators.
                    self.followed.add(node)
                    self._add(file, _parts(node, caller.line if caller and is_here else 0))
            # A decorator that does not use functools.wraps keeps the real function in its closure.
            self._add_values(map(syntax.value_in, layer.__closure__ or ()), caller)
        while isinstance(function, partial):
            self._add_values([*function.args, *function.keywords.values()], caller)
            function = function.func
        owner = function.__self__ if isinstance(function, MethodType) else function
        self._add_values([owner if isinstance(owner, type) else type(owner)], caller)

    def _add_values(self, values: Iterable[Any], caller: Site | None) -> None:
        # `isinstance` would evaluate a lazy object.
        for value in values:
            if type(value) is FunctionType and value not in self.followed:
                self.add_function(value, caller)
            elif issubclass(type(value), type):
                # An inner class leads to the class or function that it is written in.
                self._follow_import(f"{value.__module__}.{value.__qualname__}".split("."))

    def add_prefetches(self, caller: Site) -> None:
        """A `Prefetch` is digested as it is written, since its SQL may hold the time."""
        file = self._file_of(caller.filename, caller.namespace)
        for call in ast.walk(file.syntax.module):
            if isinstance(call, ast.Call) and _spans(call, caller.line):
                given = [it.value for it in call.keywords if it.arg in ("prefetch_related", None)]
                self._add(file, given)

    def complete(self) -> list[ast.AST]:
        done = 0
        while done < len(self.found):
            while done < len(self.found):
                self._follow_names(*self.found[done])
                done += 1
            for model in self.models:
                self._follow_attributes(model)
        return [node for _, node in self.found]

    def _add(self, file: File, nodes: Iterable[ast.AST]) -> None:
        self.found += [(file, node) for node in nodes if self._is_new(node)]

    def _is_new(self, it: object) -> bool:
        is_new = it not in self.followed
        self.followed.add(it)
        return is_new

    def _follow_names(self, file: File, node: ast.AST) -> None:
        for it in ast.walk(node):
            if names := _dotted(it):
                self._follow(file, names)
            if isinstance(it, ast.Attribute):
                self.words.add(it.attr)
            elif isinstance(it, ast.Constant) and PATH.fullmatch(str(it.value)):
                self.words.update(re.split(r"\.|__", str(it.value)))

    def _follow(self, file: File, names: Sequence[str]) -> None:
        if not self._is_new((file.module, *names)):
            return
        # Of a model, only the attributes that are used count.
        if model := _model_named(file.module, names[0]):
            self.models += [model] if model not in self.models else []
        else:
            self._add(file, file.syntax.by_name.get(names[0], ()))
        for target in file.imports.get(names[0], ()):
            self._follow_import([*target.split("."), *names[1:]])
        for module in file.imports.get("*", ()):
            self._follow_import([*module.split("."), *names])

    def _follow_import(self, names: list[str]) -> None:
        for count, file in self._files_along(names):
            if names[count:]:
                self._follow(file, names[count:])

    def _follow_attributes(self, model: type[Model]) -> None:
        fields = model._meta.get_fields() if apps.models_ready else ()
        for field in fields:
            related: Any = field.related_model
            if related and related not in self.models and accessor_of(field) in self.words:
                self.models.append(related)
        # A change to a field changes the table, except for the labels of its choices.
        unused = {it.name for it in fields if f"get_{it.name}_display" not in self.words}
        used = (self.words | {it.name for it in fields} | {"__str__"}) - unused
        for base in model.__mro__:
            path = base.__module__.split(".")
            for file in (it for count, it in self._files_along(path) if count == len(path)):
                for node in file.syntax.by_name.get(base.__name__, ()):
                    members = node.body if isinstance(node, ast.ClassDef) else []
                    self._add(file, [it for it in members if used & {*syntax.names_set_by(it)}])

    def _files_along(self, names: Sequence[str]) -> Iterator[tuple[int, File]]:
        """The project's modules that a dotted name begins with. It imports none of them."""
        for count, path in enumerate(_paths_along(names), 1):
            if path.is_file():
                if not self._is_projects(names[0], str(path)):
                    return
                package = names[: count if path.stem == "__init__" else count - 1]
                namespace = {"__name__": ".".join(names[:count]), "__package__": ".".join(package)}
                yield count, self._file_of(str(path), namespace)

    def _file_of(self, filename: str, namespace: dict[str, Any]) -> File:
        if filename not in self.files:
            has_text = not filename.endswith((".so", ".pyd", ".pyc"))
            index = syntax.index_of(filename if has_text else "", namespace)
            imports = _all_imports(index.module, namespace.get("__package__") or "")
            self.files[filename] = File(namespace.get("__name__", ""), index, imports)
        return self.files[filename]

    def _is_projects(self, module: str, filename: str) -> bool:
        top, path = module.partition(".")[0], Path(filename)
        if top == ENGINE or top in sys.stdlib_module_names:
            return False
        is_installed = {"site-packages", "dist-packages"} & {*path.parts}
        return top == self.package or not (
            is_installed or path.is_relative_to(sysconfig.get_path("stdlib"))
        )


def _paths_along(names: Sequence[str]) -> Iterator[Path]:
    """The file of each module that a dotted name begins with, or its folder if it has none."""
    try:
        spec = find_spec(names[0])
    except (ImportError, ValueError):
        return
    if not spec:
        return
    yield Path(spec.origin if spec.has_location and spec.origin else ".")
    folders = list(map(Path, spec.submodule_search_locations or ()))
    for name in names[1:]:
        files = [it / file for it in folders for file in (f"{name}/__init__.py", f"{name}.py")]
        folders = [it / name for it in folders if (it / name).is_dir()]
        if not (found := [*filter(Path.is_file, files), *folders]):
            return
        yield found[0]


@lru_cache(maxsize=256)
def _all_imports(module: ast.AST, package: str) -> Imports:
    return _imports(ast.walk(module), package)


def _imports(nodes: Iterable[ast.AST], package: str) -> Imports:
    found: Imports = {}
    for node in nodes:
        if isinstance(node, ast.Import):
            for it in node.names:
                top = it.name.partition(".")[0]
                found.setdefault(it.asname or top, []).append(it.name if it.asname else top)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            module = resolve_name("." * node.level + (node.module or ""), package)
            for it in node.names:
                target = module if it.name == "*" else f"{module}.{it.name}"
                found.setdefault(it.asname or it.name, []).append(target)
    return found


def _model_named(module: str, name: str) -> type[Model] | None:
    known = (models.get(name.lower()) for models in apps.all_models.values())
    return next((it for it in known if it and (it.__module__, it.__name__) == (module, name)), None)


def _dotted(node: ast.AST) -> list[str]:
    """The parts of `a.b.c`. Empty for any other expression."""
    if isinstance(node, ast.Attribute):
        return [*start, node.attr] if (start := _dotted(node.value)) else []
    return [node.id] if isinstance(node, ast.Name) else []


def _parts(function: syntax.Function, line: int) -> list[ast.AST]:
    """A function without its name, and without the decorator on `line` and those around that."""
    decorators = list(getattr(function, "decorator_list", ()))
    ours = [n for n, it in enumerate(decorators, 1) if _spans(it, line)]
    body = function.body if isinstance(function.body, list) else [function.body]
    return [*decorators[max(ours, default=0) :], function.args, *body]


def _spans(node: ast.expr, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or 0)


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

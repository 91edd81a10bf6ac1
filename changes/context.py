"""Says who makes a write, and why. Its events keep that. docs/engine/history.md explains it.

Its first use wraps two methods of Django's cursor. Until then, a write costs nothing more.
"""

import re
import traceback
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, wraps
from inspect import isasyncgenfunction, isgeneratorfunction
from typing import Any, NamedTuple, TypeVar, cast

import orjson
from asgiref.sync import iscoroutinefunction, markcoroutinefunction
from django.db import DEFAULT_DB_ALIAS
from django.db.backends.utils import CursorWrapper
from django.db.models import Model
from django.http import HttpRequest
from django.utils.functional import LazyObject, empty
from django.utils.module_loading import import_string

from changes.backends import backend
from changes.utils.attempts import attempt
from changes.utils.json import to_json

F = TypeVar("F", bound=Callable[..., Any])

MOST_BYTES = 2048
LONGEST_REQUEST_ID = 200
TRACEPARENT = re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")
# Django's own queries name each column with its table, or give it an alias.
OWN_READ = r"""SELECT\b (?: (?=.*\ FROM\ ") (?=.*(?:"\."|\ AS\ ")) | (?=.*changes_) )"""
START = r"(?:\s|\(|--[^\n]*+|/\*.*?\*/)*+"
FLAGS = re.IGNORECASE | re.DOTALL | re.VERBOSE
# A raw query may call a function that writes.
MAY_WRITE = re.compile(
    rf"""{START} (?: (?:INSERT|UPDATE|DELETE|REPLACE|MERGE|TRUNCATE|WITH|EXECUTE|CALL|DO)\b
        | (?!{OWN_READ}) SELECT\b.*\( )""",
    FLAGS,
)
NEVER_WRITES = re.compile(rf"{START} (?:{OWN_READ}|SAVEPOINT|RELEASE|ROLLBACK|COMMIT|END)", FLAGS)

# Imported by dotted path, since that module imports this one.
CAPTURES = "changes.capture.triggers.declared"


class Current(NamedTuple):
    values: dict[str, Any]
    # The values as JSON.
    text: str
    # Its user and view are read at each write, since they are not known when it begins.
    request: HttpRequest | None
    # The block that set it, and what it replaced. One `context` may be in use in several places.
    block: "context | None" = None
    outer: "Current | None" = None


_current = ContextVar[Current | None]("changes_context", default=None)


class context:
    """Adds values to the context of the writes inside. A model instance stands for its key.

    Raises ValueError if the whole is over 2 KB as JSON, and TypeError if JSON cannot hold a value.
    """

    def __init__(self, **values: Any) -> None:
        self.values = values

    def __enter__(self) -> None:
        outer = _current.get() or Current({}, "", None)
        text = to_json(outer.values | {name: _plain(it) for name, it in self.values.items()})
        if len(text) > MOST_BYTES:
            raise ValueError(f"A context has at most {MOST_BYTES} bytes as JSON, not {len(text)}.")
        _wrap_django()
        values = orjson.loads(text)
        _current.set(Current(values, text.decode(), outer.request, self, _current.get()))

    def __exit__(self, *error: object) -> None:
        it = _current.get()
        while it and it.block is not self:
            it = it.outer
        # A generator's block may end after the request that it began in.
        if it:
            _current.set(it.outer)

    def __call__(self, function: F) -> F:
        if isgeneratorfunction(function) or isasyncgenfunction(function):
            raise TypeError("A generator runs after its call. Use `with context(…)` inside it.")

        def call(*args: Any, **kwargs: Any) -> Any:
            with context(**self.values):
                return function(*args, **kwargs)

        async def call_async(*args: Any, **kwargs: Any) -> Any:
            with context(**self.values):
                return await function(*args, **kwargs)

        return cast(F, wraps(function)(call_async if iscoroutinefunction(function) else call))


class ContextMiddleware:
    """Gives a request's writes its user, method, view, request_id and traceparent."""

    sync_capable = async_capable = True

    def __init__(self, get_response: Callable[[HttpRequest], Any]) -> None:
        self.get_response, self.is_async = get_response, iscoroutinefunction(get_response)
        if self.is_async:
            markcoroutinefunction(self)
        _wrap_django()

    def __call__(self, request: HttpRequest) -> Any:
        if self.is_async:
            return self._call_async(request)
        with _using(_of_request(request)):
            return self.get_response(request)

    async def _call_async(self, request: HttpRequest) -> Any:
        with _using(_of_request(request)):
            return await self.get_response(request)


def current_text(statement: str | None = None) -> str:
    """The context as JSON, or "". The user is loaded only for a statement on a watched table."""
    if not (it := _current.get()):
        return ""
    if not it.request:
        return it.text
    match = it.request.resolver_match
    values = {"user": _user_of(it.request, statement), "view": match and match.view_name}
    values |= it.values
    # A write must not fail for its context.
    while len(text := to_json(values)) > MOST_BYTES:
        del values[max(values, key=lambda name: len(to_json({name: values[name]})))]
    return text.decode()


def _plain(value: object) -> object:
    is_record = isinstance(value, Model) or getattr(value, "is_anonymous", False) is True
    return getattr(value, "pk", None) if is_record else value


def _of_request(request: HttpRequest) -> Current:
    given = request.META.get("HTTP_X_REQUEST_ID", "")
    is_usable = 0 < len(given) <= LONGEST_REQUEST_ID and given.isascii() and given.isprintable()
    values = {"method": str(request.method)[:20]}
    values["request_id"] = given if is_usable else uuid.uuid4().hex
    if TRACEPARENT.fullmatch(parent := request.META.get("HTTP_TRACEPARENT", "")):
        values["traceparent"] = parent
    outer = _current.get()
    return Current(outer.values | values if outer else values, "", request)


def _user_of(request: HttpRequest, statement: str | None) -> object:
    user: Any = vars(request).get("user")
    is_loaded = not (issubclass(type(user), LazyObject) and user._wrapped is empty)
    if not is_loaded and (_is_loading(user) or (statement and not _names_watched_table(statement))):
        return None
    # Loading the user may write, as when it ends a session.
    with _using(None):
        key = attempt(lambda: user.pk, None) if user is not None else None
    return key if isinstance(key, int | None) else str(key)


def _is_loading(user: object) -> bool:
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "_setup")
    return any(frame.f_locals.get("self") is user for frame in frames)


def _names_watched_table(statement: str) -> bool:
    text = statement.lower()
    return any(it.table.strip('"').lower() in text for it in import_string(CAPTURES)())


@contextmanager
def _using(it: Current | None) -> Iterator[None]:
    token = _current.set(it)
    try:
        yield
    finally:
        _current.reset(token)


@cache
def _wrap_django() -> None:
    # Wrap the class, not each connection, since async code runs on other threads' connections.
    # These two run after the execute wrappers, which therefore see each statement as it was given.
    for name in ("_execute", "_executemany"):
        setattr(CursorWrapper, name, _sending(getattr(CursorWrapper, name)))


def _sending(execute: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(execute)
    def call(cursor: CursorWrapper, sql: Any, params: Any, *ignored: Any) -> Any:
        if cursor.db.alias == DEFAULT_DB_ALIAS:
            has_earlier = backend.transactions.prepare_for_context(cursor.db)
            if has_earlier or _current.get():
                text = _text_of(sql, cursor)
                if not NEVER_WRITES.match(text) if has_earlier else MAY_WRITE.match(text):
                    send = backend.transactions.with_context
                    return send(cursor, current_text(text), execute, text, params)
        return execute(cursor, sql, params)

    return call


def _text_of(sql: Any, cursor: CursorWrapper) -> str:
    """A driver may also take bytes, and statements that are composed of objects."""
    if hasattr(sql, "as_string"):
        return str(sql.as_string(cursor.cursor))
    return sql.decode() if isinstance(sql, bytes) else str(sql)

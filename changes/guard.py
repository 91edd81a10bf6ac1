"""`untracked()`: makes the triggers ignore writes.

Its first use wraps a few of Django's methods. In a project that never uses it, nothing is wrapped.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any

from django.apps import apps
from django.db import DEFAULT_DB_ALIAS
from django.db.backends.utils import CursorWrapper
from django.db.models import Model
from django.db.models.deletion import Collector

from changes.backends import backend

# Only these statements are wrapped, since SAVEPOINT or VACUUM must run as they are. A write that
# the pattern misses is not hidden, and gives events.
MAY_WRITE = re.compile(r"\b(INSERT|UPDATE|DELETE|MERGE|TRUNCATE|CALL|DO)\b", re.IGNORECASE)

Method = Callable[..., Any]

_hidden = ContextVar("changes_untracked", default=False)
is_untracked = _hidden.get


def untracked() -> AbstractContextManager[None]:
    """Hide bulk and raw writes from the feeds. The caller is responsible for telling readers."""
    _wrap_django()
    return _hiding(True)


@contextmanager
def _hiding(hidden: bool) -> Iterator[None]:
    token = _hidden.set(hidden)
    try:
        yield
    finally:
        _hidden.reset(token)


@cache
def _wrap_django() -> None:
    def deletes_real_models(collector: Collector) -> bool:
        models = [*collector.data, *(rows.model for rows in collector.fast_deletes)]
        return any(model._meta.apps is apps for model in models)

    # Wrap the class, not each connection, since async code runs on other threads' connections.
    for name in ("execute", "executemany"):
        setattr(CursorWrapper, name, _flagging(getattr(CursorWrapper, name)))
    # Saves and deletes stay tracked, though their receivers' writes do not. A migration's models
    # belong to another registry, and all their writes are hidden.
    for owner, name, applies in [
        (Model, "_save_table", lambda record: record._meta.apps is apps),
        (Collector, "delete", deletes_real_models),
    ]:
        setattr(owner, name, _tracked(getattr(owner, name), applies))


def _tracked(method: Method, applies: Method) -> Method:
    @wraps(method)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        with _hiding(False) if _hidden.get() and applies(self) else nullcontext():
            return method(self, *args, **kwargs)

    return call


def _flagging(execute: Method) -> Method:
    @wraps(execute)
    def call(cursor: CursorWrapper, sql: Any, *args: Any, **kwargs: Any) -> Any:
        database = cursor.db
        is_hidden = _hidden.get() and database.alias == DEFAULT_DB_ALIAS
        if not (is_hidden and MAY_WRITE.search(str(sql))):
            return execute(cursor, sql, *args, **kwargs)
        with backend.transactions.untracked(database):
            return execute(cursor, sql, *args, **kwargs)

    return call

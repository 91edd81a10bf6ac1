"""`untracked()`: writes that the triggers are told to pass over.

Its first use wraps a few of Django's methods. A project that never uses it gets none of that.
"""

import re
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any

from django.apps import apps
from django.db import DEFAULT_DB_ALIAS, transaction
from django.db.backends.utils import CursorWrapper
from django.db.models import Model
from django.db.models.deletion import Collector

# The PostgreSQL setting that the triggers read. It ends with its transaction, so a pooler cannot
# pass it on to another client.
FLAG = "changes.untracked"
# Only these statements are wrapped, since SAVEPOINT or VACUUM must run as they are.
# A write that this misses is not hidden: it gives events.
MAY_WRITE = re.compile(r"\b(INSERT|UPDATE|DELETE|MERGE|TRUNCATE|CALL|DO)\b", re.IGNORECASE)
# A temporary trigger belongs to one connection, and can call Python.
DROP_IMAGES = """
    CREATE TEMP TRIGGER IF NOT EXISTS changes_untracked BEFORE INSERT ON main.changes_outbox
    WHEN (NEW.old_image != '' OR NEW.new_image != '') AND changes_untracked()
    BEGIN SELECT RAISE(IGNORE); END"""

Method = Callable[..., Any]

_hidden = ContextVar("changes_untracked", default=False)
is_untracked = _hidden.get


def untracked() -> AbstractContextManager[None]:
    """Hide bulk and raw writes. The caller answers for what readers are told."""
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

    # On the class and not each connection, since async code runs on other threads' connections.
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
        with (_flag_sqlite if database.vendor == "sqlite" else _flag_postgresql)(database):
            return execute(cursor, sql, *args, **kwargs)

    return call


@contextmanager
def _flag_sqlite(database: Any) -> Iterator[None]:
    # SQLite refuses to replace a function while a query is being read, and then has it already.
    with suppress(sqlite3.OperationalError):
        database.connection.create_function("changes_untracked", 0, _hidden.get)
    # Before the engine is migrated there is no outbox, and nothing to hide.
    with suppress(sqlite3.OperationalError):
        database.connection.execute(DROP_IMAGES)
    yield


@contextmanager
def _flag_postgresql(database: Any) -> Iterator[None]:
    with (
        transaction.atomic() if database.get_autocommit() else nullcontext(),
        database.wrap_database_errors,
        database.connection.cursor() as cursor,
    ):
        cursor.execute(f"SET LOCAL {FLAG} = on")
        try:
            yield
        finally:
            # This fails only in a broken transaction, whose rollback unsets the flag.
            with suppress(database.Database.Error):
                cursor.execute(f"SET LOCAL {FLAG} = off")

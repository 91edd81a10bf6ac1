"""`untracked()`: writes that the triggers are told to pass over."""

import re
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from typing import Any

from django.db import transaction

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

_hidden = ContextVar("changes_untracked", default=False)
is_untracked = _hidden.get


def untracked() -> AbstractContextManager[None]:
    """Hide writes that send no signal. The caller answers for what readers are told."""
    return _hiding(True)


def tracked() -> AbstractContextManager[None]:
    return _hiding(False)


@contextmanager
def _hiding(hidden: bool) -> Iterator[None]:
    token = _hidden.set(hidden)
    try:
        yield
    finally:
        _hidden.reset(token)


def prepare(database: Any) -> None:
    """Call once for each new connection."""
    if database.vendor == "sqlite":
        database.connection.create_function("changes_untracked", 0, _hidden.get)


def hide(execute: Callable[..., Any], sql: Any, params: Any, many: bool, context: Any) -> Any:
    """An execute wrapper. It flags each statement, since async code may switch connections."""
    if not _hidden.get() or not MAY_WRITE.search(str(sql)):
        return execute(sql, params, many, context)
    database = context["connection"]
    if database.vendor == "sqlite":
        # Before the engine is migrated there is no outbox, and nothing to hide.
        with suppress(sqlite3.OperationalError):
            database.connection.execute(DROP_IMAGES)
        return execute(sql, params, many, context)
    with transaction.atomic() if database.get_autocommit() else nullcontext(), _flagged(database):
        return execute(sql, params, many, context)


@contextmanager
def _flagged(database: Any) -> Iterator[None]:
    with database.wrap_database_errors, database.connection.cursor() as cursor:
        cursor.execute(f"SET LOCAL {FLAG} = on")
        try:
            yield
        finally:
            # This fails only in a broken transaction, whose rollback unsets the flag.
            with suppress(database.Database.Error):
                cursor.execute(f"SET LOCAL {FLAG} = off")

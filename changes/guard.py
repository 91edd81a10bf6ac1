"""Refuses statements that would change a tracked table without an event.

`update()`, the bulk methods, a reverse `add()` and `SET_NULL` send no signal, and reach the
database through managers that a model cannot replace. They all pass a connection's wrappers.
"""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from django.db import DEFAULT_DB_ALIAS, connection, connections, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.signals import connection_created
from django.db.models import Model

from changes.errors import UntrackedWrite
from changes.models import Rewrite

WRITE = re.compile(
    r'\s*(INSERT|UPDATE|DELETE|REPLACE)\s+(?:OR\s+\w+\s+)?(?:INTO\s+|FROM\s+)?(?:"?\w+"?\.)?"?([^\s"(;]+)',
    re.IGNORECASE,
)


class Permits(threading.local):
    def __init__(self) -> None:
        self.untracked = False
        self.saving = False
        # A table, and the transaction block in which Django is deleting from it.
        self.deleting: dict[str, object] = {}
        self.migrating = False


permits = Permits()
_tables: dict[str, type[Model]] = {}


def protect(model: type[Model]) -> None:
    _tables[_table(model)] = model


@contextmanager
def untracked() -> Iterator[None]:
    """Allow bulk writes to tracked models. The caller answers for what readers are told."""
    before, permits.untracked = permits.untracked, True
    try:
        yield
    finally:
        permits.untracked = before


@contextmanager
def permit_save() -> Iterator[None]:
    before, permits.saving = permits.saving, True
    try:
        yield
    finally:
        permits.saving = before


def permit_delete(model: type[Model]) -> None:
    permits.deleting[_table(model)] = connection.atomic_blocks[-1]


def end_delete(model: type[Model]) -> None:
    permits.deleting.pop(_table(model), None)


def watch_connections() -> None:
    connection_created.connect(_watch)
    for existing in connections.all(initialized_only=True):
        _watch(existing)


def _table(model: type[Model]) -> str:
    return model._meta.db_table.lower().rpartition(".")[2].strip('"')


def _watch(connection: BaseDatabaseWrapper, **kwargs: Any) -> None:
    if _guard not in connection.execute_wrappers:
        connection.execute_wrappers.insert(0, _guard)


def _guard(execute: Callable[..., Any], sql: Any, params: Any, many: bool, context: Any) -> Any:
    write = WRITE.match(sql) if isinstance(sql, str) else None
    model = _tables.get(write[2].lower()) if write else None
    if not write or not model or _permitted(model, sql, context["connection"]):
        return execute(sql, params, many, context)

    if write[1].upper() != "UPDATE" or "RETURNING" in sql.upper():
        _refuse(model)
        return execute(sql, params, many, context)
    # SET_NULL sends its UPDATE even when no row refers to the deleted one.
    with transaction.atomic(context["connection"].alias):
        result = execute(sql, params, many, context)
        if context["cursor"].rowcount:
            _refuse(model)
        return result


def _permitted(model: type[Model], sql: str, database: BaseDatabaseWrapper) -> bool:
    # The second is how `flush` empties SQLite, and it takes the feeds' history along.
    if permits.untracked or sql == f'DELETE FROM "{model._meta.db_table}";':
        return True
    if database.alias != DEFAULT_DB_ALIAS or not database.atomic_blocks:
        return False
    deleting = permits.deleting.get(_table(model)) is database.atomic_blocks[-1]
    return permits.saving or (deleting and sql.startswith("DELETE"))


def _refuse(model: type[Model]) -> None:
    if not permits.migrating:
        raise UntrackedWrite(
            f"This statement would change {model._meta.label} without telling its feed. Call "
            "save() or delete() on each record, in the default database, or write inside "
            "changes.guard.untracked() and call changes.tracking.announce()."
        )
    # Noted in the migration's own transaction, since `migrate` may fail before it can rotate.
    if Rewrite._meta.db_table in connection.introspection.table_names():
        Rewrite.objects.get_or_create(label=model._meta.label_lower)

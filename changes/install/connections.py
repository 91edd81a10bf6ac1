"""What each connection to the feeds' database gets."""

from typing import Any

from django.db import DEFAULT_DB_ALIAS, connections
from django.db.backends.signals import connection_created

from changes import guard
from changes.install.fixtures import allow_serialized_rollback
from changes.tracking import hints


def watch_connections() -> None:
    connection_created.connect(_watch)
    for existing in connections.all(initialized_only=True):
        if existing.connection is not None:
            _watch(existing)


def _watch(connection: Any, **kwargs: Any) -> None:
    if connection.alias != DEFAULT_DB_ALIAS:
        return
    guard.prepare(connection)
    allow_serialized_rollback(connection.creation)
    # At the front, since `execute_wrapper` removes the last.
    if guard.hide not in connection.execute_wrappers:
        connection.execute_wrappers[:0] = [hints.notice, guard.hide]

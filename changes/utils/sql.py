"""Runs the engine's own SQL on the default database."""

from typing import Any

from django.db import OperationalError, connection

from changes.backends import backend

# A transaction that others wait for is ended if its process is idle for this long.
IDLE_SECONDS = 10
# A batch stops waiting for a lock and retries well before PostgreSQL's deadlock check, which might
# abort a migration or a restore instead.
LOCK_SECONDS = 0.25


class LostRace(OperationalError):
    """Another process has the work, or has changed what this one had read."""


def lost_race(error: Exception) -> bool:
    """Whether other processes' locks or writes caused `error`, so that trying again may help."""
    return isinstance(error, LostRace) or backend.transactions.is_contention(error)


def run(statement: str, params: Any = None) -> list[Any]:
    with connection.cursor() as cursor:
        cursor.execute(statement, params)
        return cursor.fetchall() if cursor.description else []


def run_uncounted(query: str) -> list[Any]:
    """Run a query on the driver's own cursor, so that a project's query counts stay the same."""
    with connection.cursor() as cursor, connection.wrap_database_errors:
        cursor.cursor.execute(query)
        return list(cursor.fetchall())


def literal(text: str) -> str:
    """Quote text as an SQL literal, for DDL, which takes no parameters."""
    return "'{}'".format(text.replace("'", "''"))


def clock() -> int:
    """The database's clock, in microseconds since 1970."""
    return int(run(f"SELECT {backend.dialect.CLOCK}")[0][0])


def quoted_tables() -> str:
    tables = connection.introspection.django_table_names(only_existing=True, include_views=False)
    return ", ".join(map(connection.ops.quote_name, sorted(tables)))

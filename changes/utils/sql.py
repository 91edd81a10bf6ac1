"""Runs the engine's own SQL on the default database."""

from typing import Any

from django.db import OperationalError, connection

from changes.backends import backend

# A transaction that others wait for is ended if its process is silent for so long.
IDLE_SECONDS = 10
# A batch gives way and tries again well before PostgreSQL looks for a deadlock, which might end a
# migration or a restore instead.
LOCK_SECONDS = 0.25


class LostRace(OperationalError):
    """Another process has the work, or has changed what this one had read."""


def lost_race(error: Exception) -> bool:
    """Whether only other processes' locks or writes caused it, so that trying again may help."""
    return isinstance(error, LostRace) or backend.transactions.is_contention(error)


def run(statement: str, params: Any = None) -> list[Any]:
    with connection.cursor() as cursor:
        cursor.execute(statement, params)
        return cursor.fetchall() if cursor.description else []


def run_uncounted(query: str) -> list[Any]:
    """On the driver's own cursor, so that a project's counts of queries stay the same."""
    with connection.cursor() as cursor, connection.wrap_database_errors:
        cursor.cursor.execute(query)
        return list(cursor.fetchall())


def literal(text: str) -> str:
    """For DDL, which takes no parameters."""
    return "'{}'".format(text.replace("'", "''"))


def clock() -> int:
    """The database's, in microseconds since 1970."""
    return int(run(f"SELECT {backend.dialect.CLOCK}")[0][0])


def quoted_tables() -> str:
    tables = connection.introspection.django_table_names(only_existing=True, include_views=False)
    return ", ".join(map(connection.ops.quote_name, sorted(tables)))

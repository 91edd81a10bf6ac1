"""The few things that SQLite and PostgreSQL do differently."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from django.db import connection, transaction

# The database's clock, in microseconds since 1970.
CLOCK = {
    "postgresql": "CAST(date_part('epoch', statement_timestamp()) * 1000000 AS bigint)",
    "sqlite": "CAST((julianday('now') - 2440587.5) * 86400000000 AS integer)",
}
JOIN_TEXT = {"postgresql": "string_agg", "sqlite": "group_concat"}
LOCK_ROW = {"postgresql": "FOR NO KEY UPDATE", "sqlite": ""}

COPY_FROM_ROWS = 20


def clock() -> int:
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT {CLOCK[connection.vendor]}")
        return int(cursor.fetchone()[0])


def insert(table: str, columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    """Insert rows of database values, several times faster than `bulk_create`."""
    if not rows:
        return
    quote = connection.ops.quote_name
    target = f"{quote(table)} ({', '.join(map(quote, columns))})"
    slots = f"({', '.join(['%s'] * len(columns))})"
    with connection.cursor() as cursor:
        if connection.vendor == "sqlite":
            cursor.executemany(f"INSERT INTO {target} VALUES {slots}", rows)
        elif len(rows) < COPY_FROM_ROWS:
            values = [value for row in rows for value in row]
            cursor.execute(f"INSERT INTO {target} VALUES {', '.join([slots] * len(rows))}", values)
        else:
            with connection.wrap_database_errors, cursor.copy(f"COPY {target} FROM STDIN") as copy:
                for row in rows:
                    copy.write_row(row)


@contextmanager
def sqlite_patience(seconds: float) -> Iterator[None]:
    with connection.cursor() as cursor:
        usual = cursor.execute("PRAGMA busy_timeout").fetchone()[0]
        cursor.execute(f"PRAGMA busy_timeout = {round(seconds * 1000)}")
        try:
            yield
        finally:
            cursor.execute(f"PRAGMA busy_timeout = {usual}")


@contextmanager
def short_transaction(patience: float) -> Iterator[None]:
    """A transaction that waits only so long for a lock, then raises OperationalError."""
    if connection.vendor == "sqlite":
        with sqlite_patience(patience), transaction.atomic():
            yield
        return
    with transaction.atomic(), connection.cursor() as cursor:
        # Without the second limit, one frozen process would stop its feed for every host.
        cursor.execute(
            "SELECT set_config('lock_timeout', %s, true),"
            " set_config('idle_in_transaction_session_timeout', '10s', true)",
            [f"{round(patience * 1000)}ms"],
        )
        yield


@contextmanager
def snapshot() -> Iterator[None]:
    """Every read inside sees the database at one moment, and holds up no writer."""
    if connection.vendor == "postgresql":
        with transaction.atomic(durable=True), connection.cursor() as cursor:
            cursor.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY")
            yield
        return
    # atomic() would begin IMMEDIATE, which takes the write lock.
    with connection.cursor() as cursor:
        cursor.execute("BEGIN DEFERRED")
        try:
            yield
        finally:
            cursor.execute("ROLLBACK")

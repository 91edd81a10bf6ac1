"""The few things that SQLite and PostgreSQL do differently."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

from django.db import connection, transaction

# The database's clock, in microseconds since 1970.
CLOCK = {
    "postgresql": "CAST(date_part('epoch', statement_timestamp()) * 1000000 AS bigint)",
    "sqlite": "CAST((julianday('now') - 2440587.5) * 86400000000 AS integer)",
}
IDLE_SECONDS = 10
# Between two long transactions. A writer that waits for SQLite's lock polls it every 25 ms.
SQLITE_PAUSE_SECONDS = 0.03
BYTES_OF = {"postgresql": "octet_length({})", "sqlite": "length(CAST({} AS blob))"}
JOIN_TEXT = {"postgresql": "string_agg", "sqlite": "group_concat"}
LOCK_ROW = {"postgresql": "FOR NO KEY UPDATE", "sqlite": ""}


def run(statement: str, params: Any = None) -> list[Any]:
    with connection.cursor() as cursor:
        cursor.execute(statement, params)
        return cursor.fetchall() if cursor.description else []


def run_each(statement: str, rows: Sequence[Sequence[Any]]) -> None:
    if rows:
        with connection.cursor() as cursor:
            cursor.executemany(statement, rows)


def run_uncounted(query: str) -> list[Any]:
    """For a query whose answer is cached, so that a project's counts of queries stay the same."""
    with connection.cursor() as cursor, connection.wrap_database_errors:
        cursor.cursor.execute(query)
        return list(cursor.fetchall())


def literal(text: str) -> str:
    """For DDL, which takes no parameters."""
    return "'{}'".format(text.replace("'", "''"))


def clock() -> int:
    return int(run(f"SELECT {CLOCK[connection.vendor]}")[0][0])


@contextmanager
def sqlite_timeout(seconds: float) -> Iterator[None]:
    [(usual,)] = run("PRAGMA busy_timeout")
    run(f"PRAGMA busy_timeout = {round(seconds * 1000)}")
    try:
        yield
    finally:
        # On the driver's own cursor, which works in a transaction that is to be rolled back.
        run_uncounted(f"PRAGMA busy_timeout = {usual}")


@contextmanager
def short_transaction(timeout: float, *, one_snapshot: bool = False) -> Iterator[None]:
    """A transaction that waits only so long for a lock, then raises OperationalError.

    On SQLite it always sees one snapshot.
    """
    if connection.vendor == "sqlite":
        with sqlite_timeout(timeout), transaction.atomic():
            yield
        return
    # Without the second limit, one frozen process would stop its feed for every host.
    start = (
        f"SET LOCAL lock_timeout = {max(1, round(timeout * 1000))};"
        f" SET LOCAL idle_in_transaction_session_timeout = '{IDLE_SECONDS}s'"
    )
    if not connection.in_atomic_block:
        level = "REPEATABLE READ" if one_snapshot else "READ COMMITTED"
        start = f"SET TRANSACTION ISOLATION LEVEL {level}; {start}"
    with transaction.atomic():
        run(start)
        yield


def unserialized() -> AbstractContextManager[None]:
    """For a lone read of what writers append. If it were SERIALIZABLE, it could make them fail."""
    is_needed = _is_serializable_by_default() and connection.get_autocommit()
    return short_transaction(IDLE_SECONDS) if is_needed else nullcontext()


@cache
def _is_serializable_by_default() -> bool:
    if connection.vendor == "sqlite":
        return False
    return run_uncounted("SHOW default_transaction_isolation") == [("serializable",)]


def limit_idleness() -> None:
    """For a transaction that others wait for: end it if its process freezes."""
    if connection.vendor == "postgresql":
        run(
            "SELECT set_config(name, %s, true) FROM (VALUES (%s)) AS setting (name)"
            " WHERE current_setting(name) = '0'",
            [f"{IDLE_SECONDS}s", "idle_in_transaction_session_timeout"],
        )


def lost_race(error: Exception) -> bool:
    """Whether a `short_transaction` failed only because another had, or had changed, its rows."""
    names = ("sqlstate", "pgcode", "sqlite_errorname")
    codes = {getattr(error.__cause__, name, None) for name in names}
    return bool(codes & {"55P03", "40001", "SQLITE_BUSY", "SQLITE_BUSY_SNAPSHOT"})


@contextmanager
def snapshot() -> Iterator[None]:
    """Every read inside sees the database at one moment, and holds up no writer."""
    if connection.vendor == "sqlite":
        with _deferred_transaction():
            yield
        return
    tables = quoted_tables()
    with transaction.atomic(durable=True), connection.cursor() as cursor:
        cursor.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY")
        # An export may wait for its pipe, and nobody waits for it.
        cursor.execute("SET LOCAL idle_in_transaction_session_timeout = 0")
        # A snapshot does not survive TRUNCATE: unlocked, a restore would empty what it reads.
        cursor.execute(f"LOCK TABLE {tables} IN ACCESS SHARE MODE")
        yield


@contextmanager
def short_snapshot(timeout: float, idle_seconds: float) -> Iterator[None]:
    """Like `snapshot`, for a few rows. It waits only so long for a lock, or for its process."""
    if connection.vendor == "sqlite":
        with _deferred_transaction():
            yield
        return
    with short_transaction(timeout, one_snapshot=True):
        run(f"SET LOCAL idle_in_transaction_session_timeout = {round(idle_seconds * 1000)}")
        yield


@contextmanager
def _deferred_transaction() -> Iterator[None]:
    """On SQLite, atomic() would begin IMMEDIATE, which takes the write lock."""
    database: Any = connection
    database.ensure_connection()
    usual, database.transaction_mode = database.transaction_mode, "DEFERRED"
    try:
        with transaction.atomic():
            yield
    finally:
        database.transaction_mode = usual


def quoted_tables() -> str:
    tables = connection.introspection.django_table_names(only_existing=True, include_views=False)
    return ", ".join(map(connection.ops.quote_name, sorted(tables)))


def expect_bulk_work() -> None:
    """Each chunk touches index pages all over the file: cache more, and checkpoint less often."""
    if connection.vendor == "sqlite":
        with connection.cursor() as cursor:
            cursor.execute("PRAGMA cache_size = -32000")
            # Zero means that the project does its own checkpoints.
            if cursor.execute("PRAGMA wal_autocheckpoint").fetchone()[0]:
                cursor.execute("PRAGMA wal_autocheckpoint = 50000")

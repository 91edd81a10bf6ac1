"""Settings are local to a transaction, since a pooler would pass a session's on to others."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache
from typing import Any

from django.db import connection, transaction

from changes.utils.sql import IDLE_SECONDS, quoted_tables, run, run_uncounted

CAN_OVERLAP = True
# The setting that the triggers read.
UNTRACKED = "changes.untracked"
# In the end this frees the rows that a frozen subscription has locked.
LONGEST_IDLE_SECONDS = 3600
CANCEL_SECONDS = 2
LOCK_NOT_AVAILABLE, SERIALIZATION_FAILURE = "55P03", "40001"
# With this, a query fails if row-level security would apply to it.
ALL_ROWS = "SET LOCAL row_security = off"


def short(timeout: float) -> AbstractContextManager[None]:
    return _limited("READ COMMITTED", timeout, IDLE_SECONDS)


def short_snapshot(timeout: float, idle_seconds: float) -> AbstractContextManager[None]:
    return _limited(f"REPEATABLE READ; {ALL_ROWS}", timeout, idle_seconds)


@contextmanager
def _limited(level: str, timeout: float, idle_seconds: float) -> Iterator[None]:
    start = f"SET LOCAL lock_timeout = {max(1, round(timeout * 1000))}; {_idle(idle_seconds)}"
    if not connection.in_atomic_block:
        start = f"SET TRANSACTION ISOLATION LEVEL {level}; {start}"
    with transaction.atomic():
        run(start)
        yield


def _idle(seconds: float) -> str:
    """The second limit is for a client that stops while a result is being sent to it."""
    limit = round(seconds * 1000)
    return f"""SET LOCAL idle_in_transaction_session_timeout = {limit};
        SET LOCAL tcp_user_timeout = {limit}"""


@contextmanager
def snapshot() -> Iterator[None]:
    tables, is_in_test = quoted_tables(), connection.in_atomic_block
    with transaction.atomic(durable=True):
        # `durable` allows no outer transaction but a TestCase's, which has begun already.
        if not is_in_test:
            run("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY")
        # An export may wait for its pipe, and nobody waits for the export.
        run("SET LOCAL idle_in_transaction_session_timeout = 0")
        # A snapshot does not survive TRUNCATE, so a restore must wait for this lock.
        run(f"LOCK TABLE {tables} IN ACCESS SHARE MODE")
        yield


def undurable(timeout: float) -> AbstractContextManager[None]:
    """The claims' table is unlogged, and no transaction keeps one of its rows locked."""
    return nullcontext()


def unserialized() -> AbstractContextManager[None]:
    is_needed = _is_serializable_by_default() and connection.get_autocommit()
    return short(IDLE_SECONDS) if is_needed else nullcontext()


@cache
def _is_serializable_by_default() -> bool:
    return run_uncounted("SHOW default_transaction_isolation") == [("serializable",)]


@contextmanager
def late_locking() -> Iterator[None]:
    with transaction.atomic():
        # At a higher level, a renewal of the lease would make the cursor's move fail.
        run(f"SET TRANSACTION ISOLATION LEVEL READ COMMITTED; {_idle(LONGEST_IDLE_SECONDS)}")
        yield


def expect_commit() -> None:
    if not connection.savepoint_ids:
        run(_idle(IDLE_SECONDS))


def limit_idleness() -> None:
    run(
        """SELECT set_config(name, %s, true)
        FROM unnest(ARRAY ['idle_in_transaction_session_timeout', 'tcp_user_timeout']) AS name
        WHERE current_setting(name) = '0'""",
        [f"{IDLE_SECONDS}s"],
    )


def expect_bulk_work() -> None:
    """The server's own cache and checkpoints serve."""


def is_contention(error: Exception) -> bool:
    codes = {getattr(error.__cause__, name, None) for name in ("sqlstate", "pgcode")}
    return bool(codes & {LOCK_NOT_AVAILABLE, SERIALIZATION_FAILURE})


def is_denial(error: Exception) -> bool:
    # Its code is that of any missing privilege, and its message is translated.
    details = getattr(error.__cause__, "diag", None)
    return bool(details and details.source_function == "check_enable_rls")


@contextmanager
def untracked(database: Any) -> Iterator[None]:
    with (
        transaction.atomic() if database.get_autocommit() else nullcontext(),
        database.wrap_database_errors,
        database.connection.cursor() as cursor,
    ):
        cursor.execute(f"SET LOCAL {UNTRACKED} = on")
        try:
            yield
        finally:
            # This fails only in a broken transaction, whose rollback undoes the setting.
            with suppress(database.Database.Error):
                cursor.execute(f"SET LOCAL {UNTRACKED} = off")


def cancel_query(driver: Any) -> None:
    if hasattr(driver, "cancel_safe"):
        driver.cancel_safe(timeout=CANCEL_SECONDS)
    else:
        driver.cancel()


def guard_cursor(cursor: Any, lock: AbstractContextManager[Any]) -> Any:
    """The driver has all rows by the time that `execute` returns."""
    return cursor

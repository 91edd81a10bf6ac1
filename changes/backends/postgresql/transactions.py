"""Settings are local to a transaction, since a pooler would pass a session's on to others."""

import logging
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache
from typing import Any

from django.db import ProgrammingError, connection, transaction
from django.db.backends.postgresql.psycopg_any import is_psycopg3

from changes.backends.base import Execute
from changes.backends.postgresql import connections
from changes.client.connections import SERVER_KEEPALIVES
from changes.utils.sql import IDLE_SECONDS, literal, quoted_tables, run, run_uncounted

logger = logging.getLogger(__name__)

CAN_OVERLAP = True
# The settings that the triggers read.
UNTRACKED, CONTEXT = "changes.untracked", "changes.context"
# Outside a transaction these may commit, which they cannot do after another statement.
MAY_COMMIT = re.compile(r"\s*(CALL|DO\b.*\b(CALL|COMMIT|ROLLBACK))\b", re.IGNORECASE | re.DOTALL)
# The attribute of Django's connection that says that its transaction was given a context.
HAS_CONTEXT = "changes_has_context"
# If no worker takes over, this frees the rows that a frozen subscription has locked.
LONGEST_IDLE_SECONDS = 3600
CANCEL_SECONDS = 2
LOCK_NOT_AVAILABLE, SERIALIZATION_FAILURE = "55P03", "40001"
# With this, a query fails if row-level security would apply to it.
ALL_ROWS = "SET LOCAL row_security = off"
# A `late_locking` transaction is known by an advisory lock, whose key is this and its name's hash.
SUBSCRIPTIONS = "'changes_subscription'::regclass"
# The role from Django's `assume_role` may not end a session of the role that logged in.
END_LATE_LOCKING = f"""
    SELECT set_config('role', 'none', true), pg_terminate_backend(pid) FROM pg_locks
    WHERE NOT (SELECT pg_try_advisory_xact_lock({SUBSCRIPTIONS}::integer, hashtext(%(name)s)))
        AND (locktype, mode, objsubid) = ('advisory', 'ShareLock', 2)
        AND (classid, objid) = ({SUBSCRIPTIONS}, hashtext(%(name)s)::oid)
        AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"""
REQUIRE_LEASE = """BEGIN
    IF NOT EXISTS (SELECT FROM changes_subscription WHERE id = {name} AND holder = {holder}) THEN
        RAISE object_not_in_prerequisite_state USING MESSAGE = 'This worker has lost its lease.';
    END IF; END"""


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
        run(f"SET LOCAL idle_in_transaction_session_timeout = 0; {SERVER_KEEPALIVES}")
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


def late_locking(name: str, holder: str | None) -> AbstractContextManager[None]:
    # At a higher level, a renewal of the lease would make the cursor's move fail.
    start = f"""SET TRANSACTION ISOLATION LEVEL READ COMMITTED; {SERVER_KEEPALIVES};
        SET LOCAL idle_in_transaction_session_timeout = '{LONGEST_IDLE_SECONDS}s'"""
    if holder:
        check = REQUIRE_LEASE.format(name=literal(name), holder=literal(holder))
        # The rollback frees the table's lock, for which a migration would have to wait.
        start += f""";
        SELECT pg_advisory_xact_lock_shared({SUBSCRIPTIONS}::integer, hashtext({literal(name)}));
        SAVEPOINT lease; DO {literal(check)}; ROLLBACK TO lease; RELEASE lease"""
    return connections.atomic_from_first_query(lambda: run(start))


def end_late_locking(name: str) -> None:
    if connection.in_atomic_block:
        return
    try:
        if run(END_LATE_LOCKING, {"name": name}):
            logger.warning("Ended the transaction of a worker that had lost %s.", name)
    except ProgrammingError as error:
        logger.error("Cannot end the transaction of a worker that had lost %s: %s", name, error)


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


def with_context(cursor: Any, text: str, execute: Execute, sql: str, params: Any) -> Any:
    """The setting travels with the statement, and lasts until its transaction ends."""
    database, own = cursor.db, cursor.cursor
    is_alone = database.autocommit and not database.connection.info.transaction_status
    if getattr(own, "name", None) or (is_alone and MAY_COMMIT.match(sql)):
        return execute(cursor, sql, params)
    setattr(database, HAS_CONTEXT, not is_alone)
    # Not SET LOCAL, of which pg_stat_statements would keep each text as a statement of its own.
    escaped = text.replace("\\", "\\\\")
    setting = f"SELECT set_config('{CONTEXT}', E{literal(escaped)}, true);"
    if _needs_pipeline(cursor, execute):
        with database.wrap_database_errors, database.connection.pipeline():
            database.Database.Cursor(database.connection).execute(setting, prepare=False)
            return execute(cursor, sql, params)
    has_params = params is not None if is_psycopg3 else bool(params)
    result = execute(cursor, (setting.replace("%", "%%") if has_params else setting) + sql, params)
    if is_psycopg3:
        own.nextset()
    return result


def _needs_pipeline(cursor: Any, execute: Execute) -> bool:
    """Whether the driver will send the statement in a form that allows no second one."""
    return is_psycopg3 and bool(
        execute.__name__ == "_executemany"
        or not isinstance(cursor.cursor, cursor.db.Database.ClientCursor)
        or cursor.db.connection.pgconn.pipeline_status
    )


def prepare_for_context(database: Any) -> bool:
    if vars(database).get(HAS_CONTEXT) and not database.connection.info.transaction_status:
        setattr(database, HAS_CONTEXT, False)
    return bool(vars(database).get(HAS_CONTEXT))


def cancel_query(driver: Any) -> None:
    if hasattr(driver, "cancel_safe"):
        driver.cancel_safe(timeout=CANCEL_SECONDS)
    else:
        driver.cancel()


def guard_cursor(cursor: Any, lock: AbstractContextManager[Any]) -> Any:
    """The driver has all rows by the time that `execute` returns."""
    return cursor

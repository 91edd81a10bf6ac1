"""A write transaction locks the whole database, and nothing but its own process can end it."""

import re
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from typing import Any

from django.db import OperationalError, connection, transaction

from changes.backends.base import Execute
from changes.guard import is_untracked
from changes.utils.sql import run, run_uncounted

# The driver takes Python's lock for each row, so two threads would only slow each other down.
CAN_OVERLAP = False
SYNCHRONOUS_NORMAL = 1
# A writer that finds the database locked tries again every 0.1 s. So once functions have had the
# lock for the first time, they leave it free for the second.
TURN_SECONDS, PAUSE_SECONDS = 0.5, 0.12
LONGEST_WAIT_SECONDS = 30
READ = re.compile(r"\s*SELECT\b", re.IGNORECASE)
# A temporary trigger belongs to one connection, and can call Python.
DROP_IMAGES = """
    CREATE TEMP TRIGGER IF NOT EXISTS changes_untracked BEFORE INSERT ON main.changes_outbox
    WHEN (NEW.old_image != '' OR NEW.new_image != '') AND changes_untracked()
    BEGIN SELECT RAISE(IGNORE); END"""
# Only the rows that triggers write have a stamp.
ADD_CONTEXT = """
    CREATE TEMP TRIGGER changes_context AFTER INSERT ON main.changes_outbox
    WHEN NEW.stamp != '' AND changes_context() != ''
    BEGIN UPDATE changes_outbox SET context = changes_context() WHERE id = NEW.id; END"""
HAS_CONTEXT = "SELECT 1 FROM pragma_table_info('changes_outbox') WHERE name = 'context'"
HAS_TRIGGER = "SELECT 1 FROM sqlite_temp_master WHERE name = 'changes_context'"
# The attribute of Django's connection that names the driver's connection which has that trigger.
PREPARED = "changes_prepared_for_context"

# The context of the statement that is running.
_context = ContextVar("changes_statement_context", default="")


@contextmanager
def short(timeout: float) -> Iterator[None]:
    with waiting_at_most(timeout), transaction.atomic():
        yield


def short_snapshot(timeout: float, idle_seconds: float) -> AbstractContextManager[None]:
    return snapshot()


@contextmanager
def snapshot() -> Iterator[None]:
    """Left alone, atomic() would begin IMMEDIATE, which takes the write lock."""
    database: Any = connection
    database.ensure_connection()
    usual, database.transaction_mode = database.transaction_mode, "DEFERRED"
    try:
        with transaction.atomic():
            yield
    finally:
        database.transaction_mode = usual


@contextmanager
def undurable(timeout: float) -> Iterator[None]:
    # Only with a write-ahead log is it safe not to wait for the disk.
    has_log = run("PRAGMA journal_mode") == [("wal",)]
    unsynced = _pragma("synchronous", SYNCHRONOUS_NORMAL) if has_log else nullcontext()
    with waiting_at_most(timeout), unsynced:
        yield


def waiting_at_most(seconds: float) -> AbstractContextManager[None]:
    return _pragma("busy_timeout", round(seconds * 1000))


@contextmanager
def _pragma(name: str, value: int) -> Iterator[None]:
    [(usual,)] = run_uncounted(f"PRAGMA {name}")
    run_uncounted(f"PRAGMA {name} = {value}")
    try:
        yield
    finally:
        # On the driver's own cursor, which works in a transaction that is to be rolled back.
        run_uncounted(f"PRAGMA {name} = {usual}")


def unserialized() -> AbstractContextManager[None]:
    return nullcontext()


@contextmanager
def late_locking(name: str, holder: str | None) -> Iterator[None]:
    turn = ExitStack()
    with turn, connection.execute_wrapper(BeginAtFirstWrite(turn)), transaction.atomic():
        # The project's own callbacks come next, and may take long.
        transaction.on_commit(turn.close)
        yield


def end_late_locking(name: str) -> None:
    """A lock goes with its process, and nothing else can end it."""


class Turns:
    """Lets this process's functions write one at a time, with pauses for other writers."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        # How long the database has been locked since the last pause, and when it was last freed.
        self.used = self.freed_at = 0.0

    @contextmanager
    def take(self) -> Iterator[None]:
        if not self.lock.acquire(timeout=LONGEST_WAIT_SECONDS):
            raise OperationalError("Another function keeps the database locked.")
        try:
            pause = self.freed_at + PAUSE_SECONDS - time.monotonic()
            if pause < 0 or self.used > TURN_SECONDS:
                time.sleep(max(pause, 0))
                self.used = 0
            self.used -= time.monotonic()
            try:
                yield
            finally:
                self.freed_at = time.monotonic()
                self.used += self.freed_at
        finally:
            self.lock.release()


_turns = Turns()


class BeginAtFirstWrite:
    """Holds back `atomic`'s BEGIN until a write, or a statement in an inner `atomic`.

    BEGIN IMMEDIATE would stop every writer while the function waits for the network. After BEGIN
    DEFERRED and a read, a write fails at once if anyone else has committed meanwhile.
    """

    def __init__(self, turn: ExitStack) -> None:
        self.turn, self.has_begun = turn, False

    def __call__(self, execute: Callable[..., Any], statement: str, *rest: Any) -> Any:
        if not self.has_begun:
            if statement.startswith("BEGIN"):
                return None
            if connection.atomic_blocks[1:] or not READ.match(statement):
                # A function may go on after a BEGIN that has failed.
                self.turn.close()
                self.turn.enter_context(_turns.take())
                run_uncounted("BEGIN IMMEDIATE")
                self.has_begun = True
        return execute(statement, *rest)


def expect_commit() -> None:
    """SQLite has no time limits."""


limit_idleness = expect_commit


def expect_bulk_work() -> None:
    """Each chunk touches index pages all over the file: cache more, and checkpoint less often."""
    run("PRAGMA cache_size = -32000")
    # Zero means that the project does its own checkpoints.
    if run("PRAGMA wal_autocheckpoint") != [(0,)]:
        run("PRAGMA wal_autocheckpoint = 50000")


def is_denial(error: Exception) -> bool:
    return False


def is_contention(error: Exception) -> bool:
    name = getattr(error.__cause__, "sqlite_errorname", None)
    return name in ("SQLITE_BUSY", "SQLITE_BUSY_SNAPSHOT")


@contextmanager
def untracked(database: Any) -> Iterator[None]:
    # SQLite refuses to replace a function while a query is being read, and then has it already.
    with suppress(sqlite3.OperationalError):
        database.connection.create_function("changes_untracked", 0, is_untracked)
    # Before the engine is migrated there is no outbox, and nothing to hide.
    with suppress(sqlite3.OperationalError):
        database.connection.execute(DROP_IMAGES)
    yield


def with_context(cursor: Any, text: str, execute: Execute, sql: str, params: Any) -> Any:
    # Inside a transaction, it is needed each time, since a rollback takes the trigger along.
    if vars(cursor.db).get(PREPARED) is not cursor.db.connection:
        _add_context_trigger(cursor.db.connection)
    token = _context.set(text)
    try:
        return execute(cursor, sql, params)
    finally:
        _context.reset(token)


def prepare_for_context(database: Any) -> bool:
    """Outside a transaction if it can, since rolling a new trigger back would end open reads."""
    driver = database.connection
    if driver and vars(database).get(PREPARED) is not driver and not driver.in_transaction:
        setattr(database, PREPARED, _add_context_trigger(driver) and driver)
    return False


def _add_context_trigger(driver: sqlite3.Connection) -> bool:
    with suppress(sqlite3.Error):
        # Before the engine is migrated, the trigger would make writes fail.
        if not driver.execute(HAS_CONTEXT).fetchall():
            return False
        if not driver.execute(HAS_TRIGGER).fetchall():
            # SQLite refuses to replace a function while a query is being read.
            with suppress(sqlite3.OperationalError):
                driver.create_function("changes_context", 0, _context.get)
            driver.execute(ADD_CONTEXT)
        return True
    return False


def cancel_query(driver: Any) -> None:
    driver.interrupt()


def guard_cursor(cursor: Any, lock: AbstractContextManager[Any]) -> Any:
    return LockedCursor(cursor, lock) if isinstance(cursor, sqlite3.Cursor) else cursor


class LockedCursor:
    """SQLite works on a query while its rows are fetched, so each fetch takes the lock.

    Closing a cursor in the middle of a fetch would crash the process.
    """

    def __init__(self, cursor: sqlite3.Cursor, lock: AbstractContextManager[Any]) -> None:
        self.cursor, self.lock = cursor, lock

    def __iter__(self) -> Iterator[Any]:
        return iter(self.fetchone, None)

    def __getattr__(self, name: str) -> Any:
        if not callable(member := getattr(self.cursor, name)):
            return member

        def locked(*args: Any, **kwargs: Any) -> Any:
            with self.lock:
                result = member(*args, **kwargs)
            return self if result is self.cursor else result

        return locked

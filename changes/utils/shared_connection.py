"""Lets another thread work in this thread's transaction, until its access is revoked."""

import copy
import threading
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

from django.db import DatabaseError, Error

from changes.backends import backend_of, is_supported

SAVEPOINT = "changes_loan"


class SharedConnection:
    """A connection lent to another thread. The owner must not use it until `end` or `revoke`."""

    def __init__(self, database: Any) -> None:
        database.inc_thread_sharing()
        self.database = database
        # None for an unsupported database, whose queries cannot be cancelled and are waited for.
        self.transactions = backend_of(database).transactions if is_supported(database) else None
        # The same driver connection, with transaction state that the borrower cannot spoil.
        self.lent = copy.copy(database)
        for name in ("savepoint_ids", "atomic_blocks", "run_on_commit"):
            setattr(self.lent, name, list(getattr(database, name)))
        self.lent.execute_wrappers = [self._execute, *database.execute_wrappers]
        self.in_transaction = not database.get_autocommit()
        # Reentrant, since a project's execute wrapper may run queries of its own.
        self.querying = threading.RLock()
        self.cursors = WeakSet[Any]()
        self.has_savepoint = self.has_failed = self.is_revoked = False

    def recover(self, *, has_raised: bool) -> None:
        """Make the transaction usable after a failed query. Raises if the connection is lost."""
        if self.has_savepoint and (has_raised or self.has_failed or self.lent.needs_rollback):
            self._run(f"ROLLBACK TO SAVEPOINT {SAVEPOINT}")
        self.has_failed = self.lent.needs_rollback = False

    def end(self) -> None:
        self.database.dec_thread_sharing()

    def revoke(self) -> None:
        """Take the connection back for its owner. The borrower's queries fail from now on."""
        self.is_revoked = True
        while not self.querying.acquire(timeout=0.05):
            self._cancel_query()
        self.lent.connection, self.lent.connect = None, _refuse
        # Close the borrower's cursors, or SQLite would interrupt the owner's statements too.
        for cursor in list(self.cursors):
            cursor.close()
        self.querying.release()
        if self.in_transaction:
            self.recover(has_raised=True)
        else:
            # Close the connection, since the borrower may have left a transaction open.
            self.database.close()

    def _execute(self, execute: Callable[..., Any], *arguments: Any) -> Any:
        with self.querying:
            if self.is_revoked:
                _refuse()
            if self.in_transaction and not self.has_savepoint:
                self._run(f"SAVEPOINT {SAVEPOINT}")
                self.has_savepoint = True
            wrapper = arguments[-1]["cursor"]
            if self.transactions:
                guarded = self.transactions.guard_cursor(wrapper.cursor, self.querying)
                if guarded is not wrapper.cursor:
                    wrapper.cursor = guarded
                    self.cursors.add(guarded)
            try:
                return execute(*arguments)
            except Error:
                self.has_failed = True
                raise

    def _run(self, statement: str) -> None:
        # Use the driver's own cursor, to bypass execute wrappers and query counts.
        with self.database.cursor() as cursor, self.database.wrap_database_errors:
            cursor.cursor.execute(statement)

    def _cancel_query(self) -> None:
        if self.transactions:
            with self.database.wrap_database_errors:
                self.transactions.cancel_query(self.database.connection)


def _refuse() -> None:
    raise DatabaseError("This thread has run out of time, and lost its connection.")

"""The transaction that a subscription's function runs in."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from django.db import connection, transaction

from changes.utils import sql

# In the end this frees the rows that a frozen worker has locked.
LONGEST_IDLE = "1h"
READ = re.compile(r"\s*SELECT\b", re.IGNORECASE)


@contextmanager
def function_transaction() -> Iterator[None]:
    """It holds up nobody before its first write, however long it lasts."""
    if connection.in_atomic_block:
        with transaction.atomic():
            yield
    elif connection.vendor == "sqlite":
        with connection.execute_wrapper(BeginAtFirstWrite()), transaction.atomic():
            yield
    else:
        with transaction.atomic():
            # At a higher level, a renewal of the lease would make the cursor's move fail.
            sql.run(
                "SET TRANSACTION ISOLATION LEVEL READ COMMITTED;"
                f" SET LOCAL idle_in_transaction_session_timeout = '{LONGEST_IDLE}'"
            )
            yield


def expect_commit() -> None:
    """Call it before moving the cursor. Other workers wait for that row until the commit."""
    if connection.vendor == "postgresql" and not connection.savepoint_ids:
        sql.run(f"SET LOCAL idle_in_transaction_session_timeout = '{sql.IDLE_SECONDS}s'")


class BeginAtFirstWrite:
    """On SQLite, holds back `atomic`'s BEGIN until a write, or a statement in an inner `atomic`.

    BEGIN IMMEDIATE would stop every writer while the function waits for the network. After BEGIN
    DEFERRED and a read, a write fails at once if anyone else has committed meanwhile.
    """

    def __init__(self) -> None:
        self.has_begun = False

    def __call__(self, execute: Callable[..., Any], statement: str, *rest: Any) -> Any:
        if not self.has_begun:
            if statement.startswith("BEGIN"):
                return None
            if connection.atomic_blocks[1:] or not READ.match(statement):
                sql.run_uncounted("BEGIN IMMEDIATE")
                self.has_begun = True
        return execute(statement, *rest)

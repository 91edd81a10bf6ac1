"""Each transaction begins by setting what it needs.

A pooler in transaction mode would refuse these as connection options, and would pass a session's
settings on to other clients.
"""

import re
from functools import cache
from typing import Any

import psycopg
from django.db.backends.postgresql import base
from psycopg.pq import TransactionStatus

from changes.utils.sql import IDLE_SECONDS
from feedsite.ops.database import timeouts

# READ WRITE fails on a standby, even one that a pooler has just switched to.
MODE = "ISOLATION LEVEL READ COMMITTED READ WRITE"
# Others, such as VACUUM, cannot share a transaction. A write with a context begins by setting that.
ORDINARY = re.compile(r"\s*(?:(SELECT)(?! set_config\()|SELECT|INSERT|UPDATE|DELETE|WITH)\b")
# On top of the server's own limit, for a server that is frozen or cut off.
SILENCE_SECONDS = 2


class Connection(psycopg.Connection[Any]):
    durability = "on"

    def wait(self, gen: Any, interval: float = 0.1, timeout: float | None = None) -> Any:
        if timeout is None and timeouts.seconds:
            timeout = timeouts.seconds + SILENCE_SECONDS
        try:
            return super().wait(gen, interval, timeout)
        except psycopg.OperationalError:
            if self.pgconn.transaction_status != TransactionStatus.ACTIVE:
                raise
            self.pgconn.finish()
            raise psycopg.OperationalError(f"no answer in {timeout} s") from None
        except psycopg.errors.FeatureNotSupported as error:
            # That is where PostgreSQL refuses to make a transaction writable.
            if error.diag.source_function != "call_bool_check_hook":
                raise
            raise psycopg.OperationalError("it is a standby, not the writable primary") from None


class Cursor(psycopg.ClientCursor[Any]):
    connection: Connection

    def execute(self, query: Any, params: Any = None, **options: Any) -> Any:
        is_alone = self.connection.pgconn.transaction_status == TransactionStatus.IDLE
        if not (is_alone and isinstance(query, str) and (match := ORDINARY.match(query))):
            return super().execute(query, params, **options)
        # Statements that are sent together are one transaction.
        start = _settings(timeouts.seconds, None if match[1] else self.connection.durability)
        super().execute(f"SET TRANSACTION {MODE};{start}{query}", params, **options)
        return self.set_result(1 + start.count(";"))


class DatabaseWrapper(base.DatabaseWrapper):
    def get_new_connection(self, conn_params: dict[str, Any]) -> Any:
        connection = super().get_new_connection(conn_params | {"cursor_factory": Cursor})
        connection.__class__, connection.autocommit = Connection, True
        [(level,)] = connection.execute("SHOW synchronous_commit")
        # Any other level waits for the local disk at least, and is the operator's choice.
        connection.durability = "on" if level == "off" else level
        return connection

    def _set_autocommit(self, autocommit: bool) -> None:
        """The driver stays in autocommit mode, so BEGIN and the settings are one round trip."""
        if not autocommit:
            idle = f"SET LOCAL idle_in_transaction_session_timeout = '{IDLE_SECONDS}s'"
            settings = _settings(timeouts.seconds, self.connection.durability)
            with self.wrap_database_errors:
                try:
                    self.connection.execute(f"BEGIN {MODE};{settings}{idle}")
                except psycopg.Error:
                    # It may be left inside a failed transaction that Django knows nothing of.
                    self.connection.close()
                    raise


@cache
def _settings(seconds: int | None, durability: str | None) -> str:
    limit = f"SET LOCAL statement_timeout = '{seconds}s';" if seconds else ""
    return limit + (f"SET LOCAL synchronous_commit = '{durability}';" if durability else "")

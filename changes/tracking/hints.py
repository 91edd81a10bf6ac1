"""Says when a commit may have filled the outbox, so that its events need not wait for a reader.

No event depends on a hint: one that is missed only makes it later.
"""

import re
import threading
from collections.abc import Callable
from typing import Any

from django.db import connection, transaction
from django.dispatch import Signal

WRITE = re.compile(
    r"""\b(?:INTO|UPDATE(?:\s+OR\s+\w+)?|DELETE\s+FROM|TRUNCATE(?:\s+TABLE)?)\s+(?:ONLY\s+)?
    (?:["\w]+\.)?["\[`]?([\w$-]+)""",
    re.IGNORECASE | re.VERBOSE,
)
# Enough for the first words of a statement and a table's name.
HINT_LENGTH = 160

# Sent with a `feed` name, outside any transaction.
committed = Signal()
# By table, in lower case and without a schema.
_feeds: dict[str, set[str]] = {}


class State(threading.local):
    def __init__(self) -> None:
        self.written: set[str] = set()
        self.paused = False


state = State()


def watch(table: str, feed: str) -> None:
    _feeds.setdefault(plain_name(table), set()).add(feed)


def plain_name(table: str) -> str:
    return table.lower().rpartition(".")[2].strip('"')


def wrote(feed: str) -> None:
    # With autocommit off and no atomic block, Django cannot say when the commit comes.
    if not state.paused and (connection.in_atomic_block or connection.get_autocommit()):
        state.written.add(feed)
        # One callback for each write, since a savepoint's rollback drops those made inside it.
        transaction.on_commit(_send, robust=True)


def wrote_table(table: str) -> None:
    for feed in _feeds.get(plain_name(table), ()):
        wrote(feed)


def notice(execute: Callable[..., Any], sql: Any, params: Any, many: bool, context: Any) -> Any:
    """An execute wrapper."""
    result = execute(sql, params, many, context)
    is_read = not isinstance(sql, str) or sql.startswith("SELECT")
    if not is_read and (write := WRITE.search(sql, 0, HINT_LENGTH)):
        # SQLite has not committed a lone statement until its rows are read.
        unread = context["connection"].vendor == "sqlite" and context["cursor"].description
        if not unread or connection.in_atomic_block:
            wrote_table(write[1])
    return result


def _send() -> None:
    while state.written:
        committed.send(None, feed=state.written.pop())

"""Pages and appends go through PL/pgSQL, which keeps its plans, also behind a pooler.

A function's name has a digest of its text. An earlier release's stays, for its running servers.
"""

from functools import cache
from typing import Any

import orjson
from django.db import connection, transaction

from changes.backends.base import DESCRIPTION_COLUMNS, Append
from changes.backends.page_query import COLUMNS, KINDS, Arguments, PageKind, PageQuery, only
from changes.backends.postgresql import append_function, tickets, transactions
from changes.backends.postgresql.outbox import TicketBatch
from changes.backends.postgresql.ticket_functions import BY_INDEX
from changes.models import new_token
from changes.utils import catalog_cache
from changes.utils.ids import digest
from changes.utils.sql import IDLE_SECONDS, run

# Key by key, or until it has statistics PostgreSQL may read all of the source's descriptions.
DESCRIPTIONS = f"""
    SELECT found.* FROM (SELECT %s AS feed, %s AS source) AS given,
        json_array_elements_text(%s) AS wanted,
        LATERAL (SELECT row_id, {DESCRIPTION_COLUMNS} FROM changes_description
            WHERE feed = given.feed AND source = given.source AND row_id = wanted LIMIT 1
        ) AS found"""
# Of a page's `Arguments`. The others are bigint.
ARGUMENT_TYPES = {"feed": "text", "key": "uuid", "keys": "jsonb", "code": "text"}
SEPARATOR = "\x1f"


class Page(PageQuery):
    JOIN_TEXT = "string_agg"
    STAYS = "%(keys)s ?| string_to_array(stays_in, ' ')"

    def merged(self, table: str, column: str, after: str) -> str:
        each = f"SELECT {column} FROM {table} WHERE key = wanted::uuid AND {column} > {after}"
        return f"""SELECT DISTINCT {column} FROM jsonb_array_elements_text(%(keys)s) AS wanted,
            LATERAL ({each} ORDER BY 1 LIMIT %(limit)s) AS next ORDER BY 1 LIMIT %(limit)s"""

    def join(self, table: str, column: str, value: str, alias: str) -> str:
        found = f"SELECT * FROM {table} WHERE feed = %(feed)s AND {only(column, value)}"
        return f"LEFT JOIN LATERAL ({found}) AS {alias} ON true"


def install() -> None:
    for name, definition in (_page_function(), _append_function()):
        if not tickets.function_body(name):
            catalog_cache.discard()
            with transactions.short(IDLE_SECONDS):
                tickets.lock_installation()
                run(f"CREATE OR REPLACE FUNCTION {tickets.schema()}.{name}{definition}")


def page(arguments: Arguments, kind: PageKind) -> list[Any]:
    with transactions.unserialized():
        return run(_page_call(kind), arguments)


@cache
def _page_call(kind: PageKind) -> str:
    return (
        f"SELECT * FROM {_page_function()[0]}({'%s, ' * len(Arguments._fields)}{KINDS.index(kind)})"
    )


@cache
def _page_function() -> tuple[str, str]:
    """Its name and definition."""
    inputs = ", ".join(ARGUMENT_TYPES.get(name, "bigint") for name in Arguments._fields)
    outputs = ", ".join(f"out_{name} {type}" for name, type in COLUMNS.items())
    numbered = {name: f"${number}" for number, name in enumerate(Arguments._fields, 1)}
    cases = "\n".join(
        f"WHEN {number} THEN RETURN QUERY {Page(kind).statement() % numbered};"
        for number, kind in enumerate(KINDS)
    )
    body = tickets.dollar_quoted(f"BEGIN CASE kind {cases} END CASE; END")
    # A stable function would take its snapshot before its locks. A table that was truncated or
    # rewritten while it waited would then seem empty.
    definition = f"({inputs}, kind integer) RETURNS TABLE ({outputs}) VOLATILE {BY_INDEX} AS {body}"
    return f"changes_page_{digest(definition)}", definition


@cache
def _append_function() -> tuple[str, str]:
    """Its name and definition."""
    return f"changes_append_{digest(append_function.DEFINITION)}", append_function.DEFINITION


def append(it: Append, timeout: float) -> bool:
    """One statement, so a process that freezes or is cut off never has the head's lock."""
    ended, mark = it.batch.progress(it.span) if isinstance(it.batch, TicketBatch) else ([], None)
    writes = it.writes
    arguments = [
        *(it.feed, *it.expected, *it.head, mark and orjson.dumps(mark._asdict()).decode()),
        *map(_as_array, ([write.id for write in writes], it.removed, ended)),
        sum([write.written + write.held_by for write in writes]),
        *_as_texts([getattr(it, name) for name in append_function.LISTS]),
    ]
    # Not a procedure's CALL, whose arguments pg_stat_statements would keep. And it does not begin
    # with SELECT, so that a project's own cursor does not take it for a read.
    call = f"""WITH appended AS (
        SELECT {_append_function()[0]}({", ".join(map(_as_sql, arguments))})) TABLE appended"""
    # In the caller's transaction, a failure must not break it.
    block = transaction.atomic() if connection.in_atomic_block else transactions.unserialized()
    with block, connection.cursor() as cursor, connection.wrap_database_errors:
        # On the driver's own cursor, since under DEBUG Django would keep each statement in memory.
        cursor.cursor.execute(call)
        return bool(cursor.fetchone()[0])


def _as_sql(value: object) -> str:
    """The driver would take longer to escape a batch's texts than to send them."""
    if value is None:
        return "NULL"
    return tickets.dollar_quoted(value) if isinstance(value, str) else f"{value:d}"


def _as_array(numbers: list[int]) -> str:
    return f"{{{str(numbers)[1:-1]}}}"


def _as_texts(lists: list[list[tuple[Any, ...]]], separator: str = SEPARATOR) -> list[str]:
    """A separator, and each list's values joined by it, one column after another.

    Both sides handle that several times as fast as JSON or arrays of text.
    """
    texts = [separator]
    for rows in lists:
        columns = (it if type(it[0]) is str else map(str, it) for it in zip(*rows, strict=True))
        texts.append(text := separator.join(map(separator.join, columns)))
        if rows and text.count(separator) != len(rows) * len(rows[0]) - 1:
            return _as_texts(lists, SEPARATOR + new_token())
    return texts

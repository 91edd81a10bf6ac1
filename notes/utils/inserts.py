"""Inserts several times faster than `bulk_create`. Nothing here sends a signal."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import orjson
from django.db import DEFAULT_DB_ALIAS, connections

from changes.utils.chunks import chunks

# From this many rows on, COPY is worth its own round trips.
COPY_FROM_ROWS = 50
MOST_PARAMETERS = 5000

Rows = Sequence[Sequence[Any]]


def insert(table: str, columns: Sequence[str], rows: Rows, using: str = DEFAULT_DB_ALIAS) -> None:
    """Rows of values as the database takes them."""
    database, target = connections[using], f'"{table}" ({names(columns)})'
    with database.cursor() as cursor:
        if suits_copy(rows, using):
            with database.wrap_database_errors, cursor.copy(f"COPY {target} FROM STDIN") as copy:
                for row in rows:
                    copy.write_row(row)
            return
        # Not executemany: on a table with triggers, SQLite journals each statement's pages.
        for chunk in chunks(rows, MOST_PARAMETERS // len(columns)):
            values = ", ".join([slots(columns)] * len(chunk))
            cursor.execute(f"INSERT INTO {target} VALUES {values}", [*chain(*chunk)])


def suits_copy(rows: Rows, using: str = DEFAULT_DB_ALIAS) -> bool:
    """Of the drivers, only psycopg 3 has the method."""
    database: Any = connections[using]
    return len(rows) >= COPY_FROM_ROWS and database.Database.__name__ == "psycopg"


def insert_json(table: str, columns: Sequence[str], rows: Rows) -> tuple[str, str]:
    """For PostgreSQL: an INSERT that further clauses may follow, and its one parameter."""
    objects = orjson.dumps([dict(zip(columns, row, strict=True)) for row in rows]).decode()
    given = f"json_populate_recordset(NULL::{table}, %s)"
    return f"INSERT INTO {table} ({names(columns)}) SELECT {names(columns)} FROM {given}", objects


def names(columns: Sequence[str]) -> str:
    return ", ".join(f'"{column}"' for column in columns)


def slots(columns: Sequence[str]) -> str:
    return f"({', '.join(['%s'] * len(columns))})"

"""Writes many rows to several tables, in the way that is fastest for the database.

PostgreSQL gets short lists together in one round trip, as JSON, and each long one by COPY.
"""

from collections.abc import Sequence
from typing import Any

import orjson
from django.db import connection

# From this many rows on, COPY is worth its own round trips.
COPY_FROM_ROWS = 50

Rows = Sequence[Sequence[Any]]


class Statements:
    """They must not depend on each other's effects. Values are JSON's types.

    Run them in a transaction that keeps other writers of the same rows out.
    """

    def __init__(self) -> None:
        self.together = connection.vendor == "postgresql"
        # Each with its rows of parameters.
        self.parts: list[tuple[str, Rows]] = []
        # These run after the parts.
        self.copies: list[tuple[str, Rows]] = []

    def add(self, statement: str, *params: Any) -> None:
        self.parts.append((statement, [params]))

    def insert(self, table: str, columns: Sequence[str], rows: Rows) -> None:
        if self._suits_copy(rows):
            self.copies.append((f"COPY {table} ({_names(columns)}) FROM STDIN", rows))
        else:
            self._insert(table, columns, rows)

    def upsert(self, table: str, key: Sequence[str], others: Sequence[str], rows: Rows) -> None:
        """Insert the rows, in place of any that have the same key. Each begins with its key."""
        if self._suits_copy(rows):
            # Half the time of ON CONFLICT.
            self.delete(table, key, [row[: len(key)] for row in rows])
            self.insert(table, (*key, *others), rows)
        else:
            assignments = ", ".join(f'"{name}" = excluded."{name}"' for name in others)
            on_conflict = f"ON CONFLICT ({_names(key)}) DO UPDATE SET {assignments}"
            self._insert(table, (*key, *others), rows, on_conflict)

    def delete(self, table: str, key: Sequence[str], rows: Rows) -> None:
        if not rows:
            return
        if not self.together:
            self.parts.append((f"DELETE FROM {table} WHERE ({_names(key)}) = {_slots(key)}", rows))
            return
        # Key by key, or until it has statistics PostgreSQL may read the whole table.
        given = ", ".join(f'given."{name}"' for name in key)
        found = f"SELECT ctid FROM {table} WHERE ({_names(key)}) = ({given})"
        self.add(
            f"DELETE FROM {table} WHERE ctid = ANY (ARRAY (SELECT ({found}) {_given(table)}))",
            _as_objects(key, rows),
        )

    def run(self) -> None:
        with connection.cursor() as cursor:
            if not self.together:
                for statement, rows in self.parts:
                    cursor.executemany(statement, rows)
            elif self.parts:
                parts = ", ".join(f"part{n} AS ({part[0]})" for n, part in enumerate(self.parts))
                params = [value for _, [row] in self.parts for value in row]
                cursor.execute(f"WITH {parts} SELECT", params)
            for statement, rows in self.copies:
                with connection.wrap_database_errors, cursor.copy(statement) as copy:
                    for row in rows:
                        copy.write_row(row)

    def _insert(self, table: str, columns: Sequence[str], rows: Rows, suffix: str = "") -> None:
        if not rows:
            return
        start = f"INSERT INTO {table} ({_names(columns)})"
        if self.together:
            statement = f"{start} SELECT {_names(columns)} {_given(table)} {suffix}"
            self.add(statement, _as_objects(columns, rows))
        else:
            self.parts.append((f"{start} VALUES {_slots(columns)} {suffix}", rows))

    def _suits_copy(self, rows: Rows) -> bool:
        """psycopg2 has no such method."""
        database: Any = connection
        return len(rows) >= COPY_FROM_ROWS and database.Database.__name__ == "psycopg"


def _names(columns: Sequence[str]) -> str:
    return ", ".join(f'"{column}"' for column in columns)


def _slots(columns: Sequence[str]) -> str:
    return f"({', '.join(['%s'] * len(columns))})"


def _given(table: str) -> str:
    return f"FROM json_populate_recordset(NULL::{table}, %s) AS given"


def _as_objects(columns: Sequence[str], rows: Rows) -> str:
    return orjson.dumps([dict(zip(columns, row, strict=True)) for row in rows]).decode()

"""Writes many rows to several tables, in the way that is fastest for the database.

PostgreSQL gets short lists together in one round trip, as JSON, and each long one by COPY.
"""

from collections.abc import Sequence
from typing import Any

from django.db import connection

from changes.utils import inserts
from changes.utils.inserts import Rows, names, slots


class Statements:
    """They must not depend on each other's effects. Values are JSON's types.

    Run them in a transaction that keeps other writers of the same rows out.
    """

    def __init__(self) -> None:
        self.together = connection.vendor == "postgresql"
        # Each with its rows of parameters.
        self.parts: list[tuple[str, Rows]] = []
        # These run after the parts.
        self.copies: list[tuple[str, Sequence[str], Rows]] = []

    def add(self, statement: str, *params: Any) -> None:
        self.parts.append((statement, [params]))

    def insert(self, table: str, columns: Sequence[str], rows: Rows) -> None:
        if inserts.suits_copy(rows):
            self.copies.append((table, columns, rows))
        else:
            self._insert(table, columns, rows)

    def upsert(self, table: str, key: Sequence[str], others: Sequence[str], rows: Rows) -> None:
        """Insert the rows, in place of any that have the same key. Each begins with its key."""
        if inserts.suits_copy(rows):
            # Half the time of ON CONFLICT.
            self.delete(table, key, [row[: len(key)] for row in rows])
            self.insert(table, (*key, *others), rows)
        else:
            assignments = ", ".join(f'"{name}" = excluded."{name}"' for name in others)
            on_conflict = f"ON CONFLICT ({names(key)}) DO UPDATE SET {assignments}"
            self._insert(table, (*key, *others), rows, on_conflict)

    def delete(self, table: str, key: Sequence[str], rows: Rows) -> None:
        if not rows:
            return
        if not self.together:
            self.parts.append((f"DELETE FROM {table} WHERE ({names(key)}) = {slots(key)}", rows))
            return
        # Key by key, or until it has statistics PostgreSQL may read the whole table.
        values = ", ".join(f'given."{name}"' for name in key)
        found = f"SELECT ctid FROM {table} WHERE ({names(key)}) = ({values})"
        given, objects = inserts.from_json(table, key, rows)
        self.add(
            f"DELETE FROM {table} WHERE ctid = ANY (ARRAY (SELECT ({found}) {given}))", objects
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
        for table, columns, rows in self.copies:
            inserts.insert(table, columns, rows)

    def _insert(self, table: str, columns: Sequence[str], rows: Rows, suffix: str = "") -> None:
        if not rows:
            return
        if self.together:
            statement, objects = inserts.insert_json(table, columns, rows)
            self.add(f"{statement} {suffix}", objects)
        else:
            statement = f"INSERT INTO {table} ({names(columns)}) VALUES {slots(columns)}"
            self.parts.append((f"{statement} {suffix}", rows))

"""Several writes of many rows each, which PostgreSQL gets in one round trip."""

from collections.abc import Sequence
from typing import Any

import orjson
from django.db import connection


class Statements:
    """They must not depend on each other's effects. Values are JSON's types."""

    def __init__(self) -> None:
        self.together = connection.vendor == "postgresql"
        # Each with its rows of parameters.
        self.parts: list[tuple[str, Sequence[Sequence[Any]]]] = []

    def add(self, statement: str, *params: Any) -> None:
        self.parts.append((statement, [params]))

    def insert(
        self, table: str, columns: Sequence[str], rows: Sequence[Sequence[Any]], suffix: str = ""
    ) -> None:
        if not rows:
            return
        names = ", ".join(f'"{column}"' for column in columns)
        if self.together:
            given = f"SELECT {names} FROM json_populate_recordset(NULL::{table}, %s)"
            objects = orjson.dumps([dict(zip(columns, row, strict=True)) for row in rows])
            self.add(f"INSERT INTO {table} ({names}) {given} {suffix}", objects.decode())
        else:
            slots = ", ".join(["%s"] * len(columns))
            self.parts.append((f"INSERT INTO {table} ({names}) VALUES ({slots}) {suffix}", rows))

    def run(self) -> None:
        with connection.cursor() as cursor:
            if not self.together:
                for statement, rows in self.parts:
                    cursor.executemany(statement, rows)
            elif self.parts:
                parts = ", ".join(f"part{n} AS ({part[0]})" for n, part in enumerate(self.parts))
                params = [value for _, [row] in self.parts for value in row]
                cursor.execute(f"WITH {parts} SELECT", params)

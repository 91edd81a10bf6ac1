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
        self._each(f"INSERT INTO {table} {{names}} {{rows}} {suffix}", table, columns, rows)

    def delete(self, table: str, columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
        where = "{names} IN ({rows})" if self.together else "{names} = {slots}"
        self._each(f"DELETE FROM {table} WHERE {where}", table, columns, rows)

    def _each(
        self, template: str, table: str, columns: Sequence[str], rows: Sequence[Sequence[Any]]
    ) -> None:
        if not rows:
            return
        names = ", ".join(f'"{column}"' for column in columns)
        if self.together:
            given = f"SELECT {names} FROM json_populate_recordset(NULL::{table}, %s)"
            self.add(template.format(names=f"({names})", rows=given), _as_objects(columns, rows))
        else:
            slots = f"({', '.join(['%s'] * len(columns))})"
            statement = template.format(names=f"({names})", rows=f"VALUES {slots}", slots=slots)
            self.parts.append((statement, rows))

    def run(self) -> None:
        with connection.cursor() as cursor:
            if not self.together:
                for statement, rows in self.parts:
                    cursor.executemany(statement, rows)
            elif self.parts:
                parts = ", ".join(f"part{n} AS ({part[0]})" for n, part in enumerate(self.parts))
                params = [value for _, [row] in self.parts for value in row]
                cursor.execute(f"WITH {parts} SELECT", params)


def _as_objects(columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    return orjson.dumps([dict(zip(columns, row, strict=True)) for row in rows]).decode()

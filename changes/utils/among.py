"""`IN` for many values, which Django and the driver would otherwise prepare one by one."""

from collections.abc import Iterable
from typing import Any

import orjson
from django.db import connection, models

# SQLite's JSON ends a text at a NUL, so `as_json` escapes those and this undoes it.
UNESCAPED = "replace(replace(value, char(1, 2), char(0)), char(1, 3), char(1))"
# Each takes the result of `as_json`.
TEXTS = {
    "postgresql": "json_array_elements_text(%s)",
    "sqlite": f"(SELECT {UNESCAPED} AS value FROM json_each(%s))",
}
AMONG = {
    "postgresql": f"= ANY (ARRAY (SELECT {TEXTS['postgresql']}))",
    "sqlite": f"IN {TEXTS['sqlite']}",
}


def as_json(values: Iterable[str], vendor: str = "") -> str:
    if (vendor or connection.vendor) == "sqlite":
        values = (value.replace("\1", "\1\3").replace("\0", "\1\2") for value in values)
    return orjson.dumps(list(values)).decode()


class Among(models.Lookup):
    prepare_rhs = False

    def as_sql(self, compiler: Any, connection: Any) -> Any:
        column, params = self.process_lhs(compiler, connection)
        values = as_json(self.rhs, connection.vendor)
        return f"{column} {AMONG[connection.vendor]}", (*params, values)


def among(field: str, values: Iterable[str]) -> Among:
    return Among(models.F(field), tuple(values))


class AmongIntegers(models.Lookup):
    prepare_rhs = False

    def as_sql(self, compiler: Any, connection: Any) -> Any:
        column, params = self.process_lhs(compiler, connection)
        return f"{column} IN ({','.join([f'{value:d}' for value in self.rhs])})", params

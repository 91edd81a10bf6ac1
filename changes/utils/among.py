"""`IN` for many values, which Django and the driver would otherwise prepare one by one."""

from collections.abc import Iterable
from typing import Any

import orjson
from django.db import models

# Each takes the result of `as_json`.
TEXTS = {"postgresql": "json_array_elements_text(%s)", "sqlite": "json_each(%s)"}
AMONG = {
    "postgresql": f"= ANY (ARRAY (SELECT {TEXTS['postgresql']}))",
    "sqlite": f"IN (SELECT value FROM {TEXTS['sqlite']})",
}


def as_json(values: Iterable[str]) -> str:
    return orjson.dumps(list(values)).decode()


class Among(models.Lookup):
    prepare_rhs = False

    def as_sql(self, compiler: Any, connection: Any) -> Any:
        column, params = self.process_lhs(compiler, connection)
        return f"{column} {AMONG[connection.vendor]}", (*params, self.rhs)


def among(field: str, values: Iterable[str]) -> Among:
    return Among(models.F(field), as_json(values))


class AmongIntegers(models.Lookup):
    prepare_rhs = False

    def as_sql(self, compiler: Any, connection: Any) -> Any:
        column, params = self.process_lhs(compiler, connection)
        return f"{column} IN ({','.join([f'{value:d}' for value in self.rhs])})", params

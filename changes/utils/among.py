"""`IN` for many values, which Django and the driver would otherwise prepare one by one."""

from collections.abc import Iterable
from typing import Any

from django.core.exceptions import EmptyResultSet
from django.db import models

from changes.backends import backend_of


class Among(models.Lookup):
    prepare_rhs = False

    def as_sql(self, compiler: Any, connection: Any) -> Any:
        column, params = self.process_lhs(compiler, connection)
        dialect = backend_of(connection).dialect
        return f"{column} {dialect.AMONG}", (*params, dialect.as_json(self.rhs))


def among(field: str, values: Iterable[str]) -> Among:
    return Among(models.F(field), tuple(values))


class AmongIntegers(models.Lookup):
    prepare_rhs = False

    def as_sql(self, compiler: Any, connection: Any) -> Any:
        if not self.rhs:
            raise EmptyResultSet
        column, params = self.process_lhs(compiler, connection)
        return f"{column} IN ({','.join([f'{value:d}' for value in self.rhs])})", params
